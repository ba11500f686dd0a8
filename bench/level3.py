"""Times KernelBench's level 3, shrunk to fit, against eager, and prints docs/level3.md."""

import level1
import shrinking

_OPENING = """\
# KernelBench level 3

`make bench-level3 KERNELBENCH=CHECKOUT` writes this page from a checkout of KernelBench. Its level
3 has whole networks and their blocks, two of which import `einops`. Each runs in eval mode through
`torch.compile` with the default options. Dynamo compiles no `nn.LSTM` or `nn.GRU`, so the engine
gets none of those. Times are in ms for a call, and a ratio is eager's time over tailfuse's.
"""
_BUDGET = shrinking.Budget(flops=16e9, nbytes=768 << 20, least_gain=0.1)

if __name__ == "__main__":
    level1.main(level1.Level(3, _OPENING, _BUDGET, is_training=False), __doc__)
