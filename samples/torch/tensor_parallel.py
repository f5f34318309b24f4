"""Splits an FP8 linear layer over ranks, by columns and by rows, and checks both against the whole.

torchrun --standalone --nproc-per-node 2 samples/torch/tensor_parallel.py
"""

import argparse
import os

import torch
import torch.distributed as dist

import fp8_iree
from fp8_iree.torch import Linear, compile_ahead

#: A block of scales must not straddle two ranks. Then every rank quantises as one layer would.
BLOCK = 128


def shard(layer: Linear, dim: int) -> Linear:
    """This rank's share of the weights, which are out_features x in_features."""
    state = {
        name: tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]
        for name, tensor in layer.state_dict().items()
    }
    out_features, in_features = state["weight"].shape
    part = Linear(in_features, out_features, False, layer.weight.device, recipe=layer.recipe)
    part.load_state_dict(state)
    return part


def column_parallel(part: Linear, x: torch.Tensor) -> torch.Tensor:
    """Each rank computes some of the result's columns."""
    ours = part(x)
    columns = [torch.empty_like(ours) for _ in range(dist.get_world_size())]
    dist.all_gather(columns, ours)
    return torch.cat(columns, dim=-1)


def row_parallel(part: Linear, x: torch.Tensor) -> torch.Tensor:
    """Each rank sums over some of the input's columns."""
    total = part(x.chunk(dist.get_world_size(), -1)[dist.get_rank()].contiguous())
    dist.all_reduce(total)
    return total


def rounded(tensor: torch.Tensor, block) -> torch.Tensor:
    """The values that are left after quantising."""
    quantized = fp8_iree.quantize(tensor.detach().numpy(), "e4m3", block)
    return torch.from_numpy(fp8_iree.dequantize(quantized))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rendezvous", default="env://", help="where the ranks meet")
    rendezvous = parser.parse_args().rendezvous
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo", rendezvous, rank=rank, world_size=ranks)

    torch.manual_seed(0)  # so that all ranks have the same layer and input
    features = BLOCK * ranks
    linear, x = torch.nn.Linear(features, features, bias=False), torch.randn(8, features)
    whole = (rounded(x, BLOCK) @ rounded(linear.weight, (BLOCK, BLOCK)).T).to(device)
    layer, x = Linear.from_float(linear, "block").to(device), x.to(device)
    for dim, split in enumerate((column_parallel, row_parallel)):
        part = shard(layer, dim)
        if os.environ["LOCAL_RANK"] == "0":
            compile_ahead(part, dtype=x.dtype)  # the others then find it in the cache
        dist.barrier()
        error = ((split(part, x) - whole).norm() / whole.norm()).item()
        if not error < 1e-3:
            raise SystemExit(f"{split.__name__} is off by {error:.1e}")
        if rank == 0:
            print(f"{split.__name__} on {ranks} ranks: relative error {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
