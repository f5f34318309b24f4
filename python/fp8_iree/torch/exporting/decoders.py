"""Exports a causal language model of `transformers` as prefill and decode over one KV cache."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.nn import Module

from fp8_iree.errors import ArgumentError, Error
from fp8_iree.torch.nn.modes import evaluating

#: The fields in which a configuration limits how far back some layers attend.
_WINDOWS = "sliding_window", "window_size"


def export_decoder(
    model: Module, length: int = 1024, chunk: int = 64
) -> dict[str, ExportedProgram]:
    """Export the functions `prefill` and `decode`, which `fp8_iree.compile` takes together.

    Each takes `tokens`, the position `start` of the first, and the number `last` of the token whose
    f32 logits it gives. They store the tokens' keys and values in a cache that they share.

    Args:
        model: A causal language model of `transformers`, quantised or not. Its dropout is left out.
        length: The most tokens that the cache holds.
        chunk: The number of tokens that `prefill` takes. `decode` takes one.
    """
    if not 1 <= chunk <= length:
        raise ArgumentError(f"chunk must be from 1 to the cache's length, {length}, not {chunk}")
    step = Step(model, length)

    def export(count: int) -> ExportedProgram:
        shapes = (count,), (), ()
        examples = (torch.zeros(shape, dtype=torch.int64, device=model.device) for shape in shapes)
        try:
            with evaluating(step):
                return torch.export.export(step, tuple(examples))
        except Error:
            raise
        except Exception as error:  # a model's own code may raise anything
            problem = f"cannot export {type(model).__name__} over a static KV cache"
            raise ArgumentError(f"{problem}: {error}") from error

    return {"prefill": export(chunk), "decode": export(1)}


class Step(Module):
    """A model's step over a few tokens of one sequence. It is also the model's KV cache."""

    def __init__(self, model: Module, length: int) -> None:
        super().__init__()
        config = model.config
        window = next(filter(None, (getattr(config, name, None) for name in _WINDOWS)), length)
        kinds = {*(getattr(config, "layer_types", None) or ())} - {"sliding_attention"}
        if window < length or kinds - {"full_attention"}:
            raise ArgumentError(f"each of the model's layers must attend to all {length} positions")
        self.model, self.length = model, length
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        for layer in range(config.num_hidden_layers):
            for kind in ("keys", "values"):
                # With positions first, a step writes whole rows.
                zeros = torch.zeros(length, heads, width, dtype=model.dtype, device=model.device)
                self.register_buffer(f"{kind}_{layer}", zeros, persistent=False)

    def forward(self, tokens: Tensor, start: Tensor, last: Tensor) -> Tensor:
        positions = start + torch.arange(len(tokens), device=tokens.device)
        is_hidden = torch.arange(self.length, device=tokens.device) > positions[:, None]
        mask = torch.where(is_hidden, -torch.inf, 0).to(self.model.dtype)
        cache = _Cache(self, positions)
        outputs = self.model(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=mask[None, None],
            logits_to_keep=last[None],
            use_cache=True,
            **{cache_keyword(self.model): cache},
        )
        if not cache.is_used:
            raise ArgumentError("the model did not use its KV cache, so it would forget each step")
        # Some models give every token's logits, whatever they are asked to keep.
        logits = outputs.logits[0]
        return (logits if len(logits) == 1 else logits[last[None]])[0].float()


def cache_keyword(module: Module) -> str:
    """The name under which a module takes its cache. Releases of `transformers` differ in this."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


class _Cache:
    """What the attention layers of `transformers` need of a cache, over a `Step`'s buffers."""

    def __init__(self, step: Step, positions: Tensor) -> None:
        self._step, self._positions = step, positions
        self.is_used = False

    def get_seq_length(self, *_: Any) -> Tensor:
        return self._positions[0]

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:
        def stored(kind: str, new: Tensor) -> Tensor:
            cache = getattr(self._step, f"{kind}_{layer}")
            if (new.shape[1], new.shape[3]) != cache.shape[1:]:
                raise ArgumentError(f"the model's cached {kind} are not a vector for each head")
            cache[self._positions] = new[0].transpose(0, 1)
            return cache.transpose(0, 1)[None]

        self.is_used = True
        return stored("keys", keys), stored("values", values)
