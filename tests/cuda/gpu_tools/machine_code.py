"""Counts the instructions that a tensor-core kernel issues for one tile, from its disassembly.

The count is that of the longest way through a role's loop. It leaves out the spinning at barriers,
and the paths that start with `ptx::rarely`.
"""

import re
from collections import Counter
from dataclasses import dataclass

import networkx as nx

_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@!?U?P\w+ )?(.*?)\s*;")
_LABEL = re.compile(r"(\.L_x_\d+):")


@dataclass(frozen=True)
class Trips:
    """How often the loops inside a consumer's loop over tiles run."""

    chunks: int
    pieces: int


def _blocks(listing: str, entry: str) -> "nx.DiGraph[int]":
    """The kernel's basic blocks, each with its `code`, without those that are left out."""
    body = listing.split(f"\n.text.{entry}:\n")[1].split("\n//----")[0]
    code: list[list[str]] = [[]]
    labels: dict[str, int] = {}
    jumps: list[tuple[int, str]] = []
    ends, rare = set(), set()
    for line in body.splitlines():
        if label := _LABEL.match(line):
            code.append([])
            labels[label[1]] = len(code) - 1
        elif found := _INSTRUCTION.match(line):
            guard, text = found.groups()
            block = len(code) - 1
            code[block].append(text)
            if (text.startswith("PMTRIG") and not guard) or "SR_CLOCKLO" in text:
                rare.add(block)
            if text.startswith(("BRA", "EXIT", "BPT")):
                # BRA.DIV is for a warp whose lanes have parted. BRA.U.ANY repeats a copy for each
                # lane that starts one, and only one does.
                if text.startswith("BRA") and not text.startswith(("BRA.DIV", "BRA.U.ANY")):
                    jumps += [(block, target) for target in re.findall(r"\.L_x_\d+", text)]
                if not guard and "," not in text:
                    ends.add(block)
                code.append([])
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from((i, {"code": own}) for i, own in enumerate(code))
    graph.add_edges_from((i, i + 1) for i in range(len(code) - 1) if i not in ends)
    graph.add_edges_from((block, labels[target]) for block, target in jumps)
    graph.remove_nodes_from(rare)
    return graph.subgraph(nx.descendants(graph, 0) | {0})


def _count(code: list[str]) -> Counter[str]:
    # A product takes columns / 2 cycles, unless shared memory is slower to bring its operands.
    widths = [int(found[1]) for text in code if (found := re.match(r"HGMMA\.64x(\d+)", text))]
    cycles = sum(max(n // 2, 16 + n // 4) for n in widths)
    return Counter(slots=len(code), issuing_products=len(code) if widths else 0, cycles=cycles)


def _loops(graph: "nx.DiGraph[int]") -> list[set[int]]:
    parts = nx.strongly_connected_components(graph)
    return [part for part in parts if len(part) > 1 or graph.has_edge(min(part), min(part))]


def _round(whole: "nx.DiGraph[int]", loop: set[int], trips: Trips | None) -> Counter[str]:
    """The longest way once around `loop`. Without `trips`, it may hold no loop."""
    head = min(i for i in loop if set(whole.predecessors(i)) - loop)
    body = nx.DiGraph(whole.subgraph(loop))
    body.remove_edges_from(list(body.in_edges(head)))
    inner = _loops(body)
    if inner and trips is None:
        raise ValueError("the loader has a loop of unknown length")

    def weight(part: set[int]) -> Counter[str]:
        if trips is None or part not in inner:
            return _count(whole.nodes[min(part)]["code"])
        once = _round(whole, part, trips)
        if once["cycles"] and not once["chunked"]:
            once["issuing_products"] = once["slots"]
        # Around the loop over chunks are those over scales and flushes, which count once.
        times = trips.pieces if not once["cycles"] else 1 if once["chunked"] else trips.chunks
        return Counter({key: n * times for key, n in once.items()} | {"chunked": once["cycles"]})

    parts = nx.condensation(body)
    longest: dict[int, Counter[str]] = {}
    for i in nx.topological_sort(parts):
        before = (longest[j] for j in parts.predecessors(i))
        start = max(before, key=lambda way: way["slots"], default=Counter[str]())
        longest[i] = start + weight(parts.nodes[i]["members"])
    return max(longest.values(), key=lambda way: way["slots"])


def count_tile(listing: str, entry: str, trips: Trips) -> dict[str, float]:
    """For one of the four warp schedulers, and the tile of the slowest phase.

    The consumer's figures are those of one warp. The loader's four warps share the chunks.
    """
    graph = _blocks(listing, entry)

    def role(opcode: str, known: Trips | None) -> Counter[str]:
        start = next(i for i in graph if opcode in "".join(graph.nodes[i]["code"]))
        loops = _loops(graph.subgraph(nx.descendants(graph, start)))
        return max((_round(graph, loop, known) for loop in loops), key=lambda way: way["slots"])

    consumer = role("USETMAXREG.TRY_ALLOC", trips)
    return {
        "cycles": consumer["cycles"],
        "loader": role("USETMAXREG.DEALLOC", None)["slots"] * trips.chunks / 4,
        "products": consumer["issuing_products"],
        "tail": consumer["slots"] - consumer["issuing_products"],
    }
