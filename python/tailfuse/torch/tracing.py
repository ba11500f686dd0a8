"""Makes AOTAutograd trace what eager does, and above all with eager's strides.

Strides decide whether `contiguous()` and `reshape` copy, and that is settled while tracing. Fake
tensors have other strides than eager for norms, pools, in-place ops and more. So each fake result
is corrected as it is made: by the engine's rule for the op, or else by running the op once.
"""

import contextlib
import dataclasses
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._inductor.config
from torch import fx
from torch._functorch._aot_autograd.descriptors import SyntheticBaseAOTInput, ViewBaseAOTInput
from torch._functorch._aot_autograd.schemas import OutputType
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from tailfuse.torch import strides, support, whole_ops
from tailfuse.torch.builder import Unsupported, Value
from tailfuse.torch.conform import DOUBTFUL, for_pytorch
from tailfuse.torch.rules import LOOSE
from tailfuse.torch.strides import Layout

_AOT_CONFIG = {
    # A backward pass runs outside autocast, with the dtypes of its forward pass.
    "backward_pass_autocast": "off",
    # A result may overlap itself, and a gradient with its strides would lose elements.
    "guess_tangent_strides_as_outputs": False,
    # It refuses a checkpointed dropout in a graph that needs no gradient.
    "remat_using_tags_for_fwd_loss_bwd_graph": False,
}


def _stand_in(x: Any) -> Any:
    """A real operand of the example's layout. Ones suit most ops, and zeros most indices."""
    if not isinstance(x, torch.Tensor):
        return strides.example(x)
    layout = strides.example_layout(x)
    fill = x.is_floating_point() or x.is_complex()
    return torch.full((strides.reach(layout),), fill, dtype=x.dtype, device="cpu").as_strided(
        *layout
    )


def _layouts(results: Any) -> list[Layout | None]:
    def layout(x: Any) -> Layout | None:
        if isinstance(x, torch.Tensor):
            return strides.example_layout(x)
        return x.layout if isinstance(x, Value) else None

    return [layout(x) for x in (results if isinstance(results, tuple | list) else [results])]


def _eager_layouts(op: Any, args: Any, kwargs: Any) -> list[Layout | None]:
    if op not in LOOSE:
        with contextlib.suppress(Unsupported):
            return _layouts(support.apply_rule(op, args, kwargs))
    leaves = pytree.tree_leaves((args, kwargs))
    if any(
        isinstance(x, torch.Generator) or (isinstance(x, torch.Tensor) and x.device.type != "cpu")
        for x in leaves
    ):
        return []
    try:
        with _disable_current_modes(), torch.random.fork_rng(devices=[]):
            args, kwargs = pytree.tree_map(_stand_in, (args, kwargs))
            called = getattr(torch.ops.aten, op._opname.removesuffix("_functional"))
            return _layouts((op if called is op.overloadpacket else called)(*args, **kwargs))
    except (RuntimeError, IndexError, ValueError):  # It refuses the values.
        return []


def _is_plain(x: torch.Tensor) -> bool:
    layout = strides.example_layout(x)
    return layout.strides == strides.contiguous(layout.shape)


def _describe(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return strides.example_layout(x), x.dtype, x.device
    return strides.example(x)


def _writes_first_operand(op: Any) -> bool:
    arguments = op._schema.arguments
    return bool(arguments and arguments[0].is_write and torch.Tag.inplace_view not in op.tags)


class Tracing:
    """One compilation's corrections."""

    def __init__(self) -> None:
        self._corrected: set[Any] = set()  # The ops that needed one.
        self._known: dict[str, list[Layout | None]] = {}
        self._in_fake_op = False
        self._in_place: tuple[str, torch.Tensor] | None = None  # The op's name and its target.

    @contextlib.contextmanager
    def as_eager(self) -> Iterator[None]:
        with (
            whole_ops.kept_whole(),
            torch._functorch.config.patch(_AOT_CONFIG),
            # A draw whose result is unused still moves the generator.
            torch._inductor.config.patch(fallback_random=True),
            _intercepted(FunctionalTensorMode, "__torch_dispatch__", self._functionalize),
            _intercepted(FakeTensorMode, "dispatch", self._fake),
        ):
            yield

    def mark_doubtful(self, module: fx.GraphModule) -> None:
        """Mark the values to which PyTorch might give other strides than the traced ones."""
        for node in module.graph.nodes:
            op = (node.args[0] if node.target is operator.getitem else node).target
            if op in self._corrected or support.is_custom(op):
                node.meta[DOUBTFUL] = True
        for body in module.children():  # Of `cond` and its like, which PyTorch runs as they are.
            if isinstance(body, fx.GraphModule):
                self.mark_doubtful(body)
                if any(DOUBTFUL in node.meta for node in body.graph.nodes):
                    body.graph = for_pytorch(body.graph)

    def _functionalize(self, run: Callable[[], Any], _: Any, op: Any, args: Any, __: Any) -> Any:
        if not support.is_aten(op) or not _writes_first_operand(op):
            return run()
        outer, self._in_place = self._in_place, (op._opname.rstrip("_"), args[0])
        try:
            return run()
        finally:
            self._in_place = outer

    def _fake(self, run: Callable[[], Any], mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
        if self._in_fake_op or not support.is_aten(op):
            return run()
        self._in_fake_op = True
        try:
            if op in whole_ops.FAKE_RESULTS:
                with mode:
                    results = whole_ops.FAKE_RESULTS[op](*args)
            else:
                results = run()
            if op.is_view or op._schema.is_mutable or support.depends_on_data(op):
                return results
            return self._correct(mode, op, args, kwargs, results)
        finally:
            self._in_fake_op = False

    def _correct(self, mode: Any, op: Any, args: Any, kwargs: Any, results: Any) -> Any:
        listed = list(results) if isinstance(results, tuple | list) else [results]
        made = [x for x in listed if isinstance(x, torch.Tensor)]
        leaves = pytree.tree_leaves((args, kwargs))
        given = [x for x in leaves if isinstance(x, torch.Tensor)]
        if not given or not any(x.dim() > 1 for x in made) or op in support.ALIASING:
            return results
        if not all(map(strides.has_example, leaves + made)):
            return results
        if self._in_place and op._opname.removesuffix("_functional") == self._in_place[0]:
            target = strides.example_layout(self._in_place[1])
            wanted: list[Layout | None] = [Layout(target.shape, strides.preserved(target))]
        elif all(map(_is_plain, given + made)):
            return results
        else:
            key = repr((op, pytree.tree_map(_describe, (args, kwargs))))
            if key not in self._known:
                self._known[key] = _eager_layouts(op, args, kwargs)
            wanted = self._known[key]
        for i, (x, layout) in enumerate(zip(listed, wanted, strict=False)):
            if layout is not None and isinstance(x, torch.Tensor):
                listed[i] = self._with_layout(mode, op, x, layout)
        if isinstance(results, tuple):
            return tuple(listed)
        return listed if isinstance(results, list) else listed[0]

    def _with_layout(self, mode: Any, op: Any, x: torch.Tensor, wanted: Layout) -> torch.Tensor:
        traced = strides.example_layout(x)
        if traced == wanted or traced.shape != wanted.shape or not strides.is_dense(wanted):
            return x
        if not strides.has(traced, wanted.strides):
            self._corrected.add(op)
        with mode:
            return strides.in_order(x, strides.order(wanted))


def mend_call(graph: fx.Graph) -> None:
    """Correct what AOTAutograd is to do around each call of the graph that is being compiled."""
    traced = torch._guards.TracingContext.get().fw_metadata
    if traced is None:
        return
    # The backward pass overwrites nothing that was saved, so `retain_graph` is always allowed.
    traced.bw_donated_idxs = []
    # It makes a result that is a view by replaying view ops, and may start from the wrong tensor:
    # from the common base of inputs that overlap, or from `y.t()` for `y.t().detach()`.
    origins = (node.meta.get("desc") for node in graph.find_nodes(op="placeholder"))
    merged = any(isinstance(each, SyntheticBaseAOTInput | ViewBaseAOTInput) for each in origins)
    for i, result in enumerate(traced.output_info):
        of_another = result.output_type is OutputType.alias_of_intermediate_base_is_user_output
        if merged or (of_another and not result.requires_grad):
            traced.output_info[i] = dataclasses.replace(result, view_meta_sequence=None)


@contextlib.contextmanager
def _intercepted(owner: type, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Send this thread's calls of a mode's dispatcher through `hook`."""
    original, thread = getattr(owner, name), threading.get_ident()

    def dispatch(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def run() -> Any:
            return original(mode, op, types, args, kwargs)

        return hook(run, mode, op, args, kwargs or {}) if threading.get_ident() == thread else run()

    setattr(owner, name, dispatch)
    try:
        yield
    finally:
        setattr(owner, name, original)
