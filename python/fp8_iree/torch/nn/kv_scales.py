"""The scales that a checkpoint has for an FP8 KV cache, kept beside each attention's weights."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import Module

#: For each name that a checkpoint gives such a scale, the buffers that it fills.
BUFFERS = {
    "k_scale": ("fp8_key_scale",),
    "v_scale": ("fp8_value_scale",),
    "kv_scale": ("fp8_key_scale", "fp8_value_scale"),
}


def keep(model: Module, scales: Mapping[str, Tensor]) -> None:
    """Give each scale to the nearest module around its key that has a place in a cache."""
    owners = {name: m for name, m in model.named_modules() if hasattr(m, "layer_idx")}
    for key, scale in scales.items():
        if around := [name for name in owners if key.startswith(f"{name}.")]:
            owner = owners[max(around, key=len)]
            device = next(owner.parameters(), scale).device
            for buffer in BUFFERS[key.rpartition(".")[2]]:
                owner.register_buffer(buffer, scale.float().to(device), persistent=False)


def stored(model: Module) -> dict[str, Tensor]:
    """The model's scales as compressed-tensors stores them: one, or one for each head."""
    return {
        f"{name}.{key}": scale.reshape((-1, 1, 1) if scale.numel() > 1 else 1).clone()
        for name, module in model.named_modules()
        for key, scale in zip(("k_scale", "v_scale"), scales_of(module), strict=True)
        if scale is not None
    }


def scales_of(attention: Module) -> tuple[Tensor | None, Tensor | None]:
    """The scales of an attention's cached keys and values, if its checkpoint had both."""
    keys, values = (getattr(attention, name, None) for name in BUFFERS["kv_scale"])
    return (None, None) if keys is None or values is None else (keys, values)
