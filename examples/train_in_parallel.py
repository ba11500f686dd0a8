"""Several processes share a batch under DistributedDataParallel, and get the gradients of one.

    torchrun --standalone --nproc-per-node 2 examples/train_in_parallel.py

The exit status is 1 if a gradient is off by more than 1e-4 of its norm.
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # So every rank has the same weights, and the same whole batches.
    # A batch norm would see only its own rank's samples, with any backend.
    layers = [nn.Conv2d(3, 32, 3), nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 64, 3), nn.GELU()]
    alone = nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64 * 14 * 14, 32))
    shared = copy.deepcopy(alone)
    model = torch.compile(DistributedDataParallel(shared, bucket_cap_mb=1), backend="tailfuse")

    for step in range(3):
        x, y = torch.randn(8 * ranks, 3, 32, 32), torch.randint(32, (8 * ranks,))
        alone.zero_grad()
        shared.zero_grad()
        F.cross_entropy(alone(x), y).backward()
        F.cross_entropy(model(x.chunk(ranks)[rank]), y.chunk(ranks)[rank]).backward()
        pairs = zip(shared.parameters(), alone.parameters(), strict=True)
        worst = max((ours.grad - one.grad).norm() / one.grad.norm() for ours, one in pairs)
        print(f"rank {rank}, step {step}: the gradients are within {worst:.1e} of one process's")
        if not worst <= 1e-4:
            raise SystemExit("that is too far")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
