"""Inference on one batch, split between processes.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded.py net.onnx x.npy y.npy

Rank 0 alone reads the files. It sends the program to the others, pickled with its weights, and a
share of the batch to each. The model takes one input with a symbolic batch, and has one output.
"""

import argparse
import os

import numpy as np
import torch.distributed as dist

import tailfuse


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a model on a batch, split between processes.")
    for name in ("model", "input", "output"):
        parser.add_argument(name)
    files = parser.parse_args()
    if os.path.realpath(files.output) in map(os.path.realpath, (files.model, files.input)):
        parser.error(f"the result would replace {files.output}")

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # The ranks share one machine.
    dist.init_process_group("gloo")
    leads, ranks = dist.get_rank() == 0, dist.get_world_size()

    jobs = results = None
    if leads:
        program = tailfuse.load(files.model)
        jobs = [(program, shard) for shard in np.array_split(np.load(files.input), ranks)]
        results = [None] * ranks
    received = [None]
    dist.scatter_object_list(received, jobs)
    program, shard = received[0]
    dist.gather_object(program(shard), results)
    if leads:
        np.save(files.output, np.concatenate(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
