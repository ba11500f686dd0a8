"""Where a backward pass starts a new region, so that saved values are freed as it goes."""

import itertools

import torch
from torch import fx

from tailfuse.torch import stand_ins
from tailfuse.torch.passes import SAVED, base, producer, size_in_bytes
from tailfuse.torch.saving_costs import CONTRACTIONS

HEAVY = {*CONTRACTIONS, torch.ops.aten.convolution_backward.default, stand_ins.attention_gradient}
_MOST_STRETCHES = 32
_LEAST_FREED = 2 << 20  # In bytes.


def starts(graph: fx.Graph) -> set[fx.Node]:
    """Each lies between two contractions, at the last place where least is in flight."""
    nodes = list(graph.nodes)[:-1]
    position = {node: i for i, node in enumerate(nodes)}
    last_use = {base(x): i for i, node in enumerate(nodes) for x in node.all_input_nodes}
    in_flight, freed = [0] * (len(nodes) + 1), [0] * (len(nodes) + 1)
    for node in last_use:
        if node.op != "placeholder":
            in_flight[position[producer(node)] + 1] += size_in_bytes(node)
            in_flight[last_use[node] + 1] -= size_in_bytes(node)
        elif SAVED in node.meta:
            freed[last_use[node] + 1] += size_in_bytes(node)
    in_flight, freed = (list(itertools.accumulate(each)) for each in (in_flight, freed))

    found: set[fx.Node] = set()
    due = step = max(freed[-1] // _MOST_STRETCHES, _LEAST_FREED)
    heavy = [i for i, node in enumerate(nodes) if node.target in HEAVY]
    for before, after in itertools.pairwise(heavy):
        places = [i for i in range(after, before, -1) if producer(nodes[i]) is nodes[i]]
        place = min(places, key=in_flight.__getitem__)
        results = (x for x in (nodes[before], *nodes[before].users) if producer(x) is nodes[before])
        cuts_tail = any(
            last_use.get(x, 0) >= place and nodes[last_use[x]].target not in HEAVY for x in results
        )
        if freed[place] >= due and not cuts_tail:
            found.add(nodes[place])
            due = freed[place] + step
    return found
