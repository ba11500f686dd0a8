"""A model's graph as the command line shows and saves it, with the sizes that flags give."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tailfuse._core import Error
from tailfuse._graphs import Network
from tailfuse.onnx import emit, sizes
from tailfuse.onnx.model import Model
from tailfuse.onnx.settings import marked, possible
from tailfuse.onnx.translate import translate

_BATCH = 2  # With 1, a translation could take the axis for one that broadcasts.
_TIED_SIZES = (256, _BATCH, 512, 16384, 64 * 3 * 5 * 7)
_MOST_TRIALS = 60


def _with_settings(model: Model, given: Mapping[str, Any] | None) -> Model:
    """Any small input that is given a value becomes a constant of the graph."""
    return marked(model, possible(model).intersection(given or ()))


def at_size(
    model: Model,
    batch: int | None,
    dims: Mapping[str, int] | None,
    settings: Mapping[str, Any] | None,
    stays_open: Sequence[str] = (),
) -> Network:
    model = _with_settings(model, settings)
    shapes = iter(sizes.input_shapes(model, batch, dims))
    values = sizes.setting_values(model, settings or {})
    given = [values[x.name] if x.is_setting else next(shapes) for x in model.inputs]
    (whole,) = translate(model, given, stays_open)
    return emit.with_output_names(whole.network, model.output_names)


def _examples(free: Sequence[str], batches: set[str]) -> Iterator[dict[str, int]]:
    """Sizes that most models take: at first all different, and then tied in more and more ways."""
    others = [name for name in free if name not in batches]
    for tied in range(len(others) + 1):
        for chosen in itertools.combinations(others, tied):
            for size in _TIED_SIZES if tied else _TIED_SIZES[:1]:
                own = {
                    name: size if name in chosen else 256 + 64 * i for i, name in enumerate(others)
                }
                yield {name: own.get(name, _BATCH) for name in free}


def _pinned(network: Network, free: Sequence[str]) -> list[str]:
    """The dimensions that the graph takes at one size only."""
    graph, own_name = network.graph, emit.Names().add
    pins = {
        f"{name} == {size}": name for name, size in zip(graph.dimensions, graph.sizes, strict=True)
    }
    found = {pins.get(text) for text in graph.requirements}
    return [name for name in free if own_name(name) in found]


def _with_batch_of_one(network: Network) -> Network:
    """As its example, for programs that go by a port's shape."""
    graph = network.graph
    ones = [1 if size == _BATCH else size for size in graph.sizes]
    return replace(network, graph=graph.at(ones, keeps_dimensions=True))


def dynamic(
    model: Model, batch: int | None, dims: Mapping[str, int], settings: Mapping[str, Any]
) -> tuple[Network, str | None]:
    """Each symbolic dimension without a size stays one. It also says why the batch has not."""
    model = _with_settings(model, settings)
    batches = sizes.batch_names(model)
    free = [name for name in sizes.names(model) if name not in dims]
    free = [name for name in free if not (batch and name in batches)]
    if not free:
        return at_size(model, batch, dims, settings), None
    sizes.setting_values(model, settings)
    sizes.input_shapes(model, batch, {**dims, **dict.fromkeys(free, 1)})
    network, faults = None, []
    for example in itertools.islice(_examples(free, batches), _MOST_TRIALS):
        try:
            network = at_size(model, batch, {**dims, **example}, settings, free)
            break
        except Error as error:
            faults.append(error)
    stuck = _pinned(network, free) if network else free
    if network and not stuck:
        with contextlib.suppress(Error):
            return _with_batch_of_one(network), None
    if not batch and not batches.isdisjoint(stuck or free):
        why = (
            "the model's structure depends on its batch, which is therefore 1; --batch sets another"
        )
        return dynamic(model, 1, dims, settings)[0], why
    flags = " ".join(f"--dim {name}=N" for name in stuck or free)
    cause = (
        "its structure depends on their sizes"
        if network
        else f"none that were tried fit ({faults[0]})"
    )
    raise Error(f"{model.source}: its symbolic dimensions need sizes, as {cause}: add {flags}")
