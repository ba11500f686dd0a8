"""Edits a joint graph, so that its backward pass needs only what the engine makes anyway."""

import operator
from typing import Any

import torch
from torch import fx

from tailfuse.torch import gpu, stand_ins, strides, support
from tailfuse.torch.conform import INNER
from tailfuse.torch.passes import RESPELLED, is_tensor, producer
from tailfuse.torch.rules import STORES, VIEWS

aten = torch.ops.aten

# Each norm's kind, and where its weight is among its arguments. Its bias follows that.
_NORMS: dict[Any, tuple[str, int]] = {
    aten._native_batch_norm_legit.no_stats: ("batch", 1),
    aten._native_batch_norm_legit_functional.default: ("batch", 1),
    aten.native_group_norm.default: ("group", 1),
    aten.native_layer_norm.default: ("layer", 2),
}
_MAX_POOLS: dict[Any, int] = {
    aten.max_pool2d_with_indices_backward.default: 2,
    aten.max_pool3d_with_indices_backward.default: 3,
    aten.adaptive_max_pool2d_backward.default: 2,
    aten.adaptive_max_pool3d_backward.default: 3,
}
_CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default
_LEAST_INNER_CHANNELS = 8


def insert_after(last: fx.Node, like: fx.Node, target: Any, *args: Any) -> fx.Node:
    if last.op == "placeholder":
        last = last.graph.find_nodes(op="placeholder")[-1]
    with last.graph.inserting_after(last):
        made = last.graph.call_function(target, args)
    made.meta["val"] = like.meta["val"]
    return made


def _parts(call: fx.Node) -> dict[Any, fx.Node]:
    return {user.args[1]: user for user in call.users if user.target is operator.getitem}


def _respell(call: fx.Node, target: Any, *args: Any) -> None:
    """The call's first result, from its others. The second of `args` is one of those."""
    result = _parts(call)[0]
    made = insert_after(max(call.users), result, target, *args)
    made.meta |= result.meta | {RESPELLED: True}
    result.replace_all_uses_with(made)


def _respell_dropout(draw: fx.Node) -> None:
    x, p, _ = draw.args
    parts = _parts(draw)
    if len(parts) == 2 and type(p) is float and support.why_unsupported(draw) is None:
        _respell(draw, aten.native_dropout_backward.default, x, parts[1], 1 / (1 - p))


def _respell_norm(norm: fx.Node) -> None:
    kind, weight = _NORMS[norm.target]
    parts = _parts(norm)
    if all(i in parts and parts[i].users for i in range(3)) and not support.why_unsupported(norm):
        affine = norm.args[weight : weight + 2]
        _respell(norm, stand_ins.normalise, norm.args[0], parts[1], parts[2], *affine, kind)


def _drop_empty_statistics(backward: fx.Node) -> None:
    """A batch norm in eval mode returns two, which its gradient takes and does not read."""
    *first, _mean, _rstd, is_training, eps, wanted = backward.args
    running: Any = first[3]
    if not is_training and running is not None:
        empty = insert_after(backward.prev, running, aten.slice.Tensor, running, 0, 0, 0)
        empty.meta["val"] = running.meta["val"].new_empty(0)
        backward.args = *first, empty, empty, is_training, eps, wanted


def _stand_in(node: fx.Node, target: Any, *args: Any) -> None:
    """Only if the engine then runs it."""
    before = node.target, node.args
    node.target, node.args = target, args
    if support.why_unsupported(node) is not None:
        node.target, node.args = before


def _drop_indices(backward: fx.Node) -> None:
    """Not if the model uses them too, for the two must then agree on every tie."""
    args: Any = backward.args
    gradient, x, *geometry, indices = args
    rank = _MAX_POOLS[backward.target]
    if not geometry:  # It is adaptive, and so a plain pool if its windows are alike.
        pairs = list(zip(*(each.meta["val"].shape[-rank:] for each in (x, gradient)), strict=True))
        if not all(type(n) is int and type(m) is int and m and n % m == 0 for n, m in pairs):
            return
        window = [n // m for n, m in pairs]
        geometry = [window, window, [0] * rank, [1] * rank, False]
    if len(indices.users) == 1:
        _stand_in(backward, stand_ins.max_pool_gradient, gradient, x, rank, *geometry)


def _add_rows_in_place(backward: fx.Node) -> None:
    """A table that is tied to another layer gets its rows added to that one's gradient."""
    args: Any = backward.args
    gradient, ids, _count, padding, by_frequency = args
    total = next(iter(backward.users), backward)
    if len(backward.users) != 1 or total.target is not aten.add.Tensor or total.kwargs:
        return
    others = [x for x in total.all_input_nodes if x is not backward]
    forms = {(x.meta["val"].dtype, str(x.meta["val"].shape)) for x in (*others, backward)}
    if len(others) != 1 or len(forms) != 1 or padding != -1 or by_frequency:
        return
    if not strides.has_example(gradient.meta["val"]) or gpu.is_gpu(total.meta["val"].device):
        return

    def reshaped(x: fx.Node, shape: list[int]) -> fx.Node:
        made = insert_after(total.prev, x, aten.view.default, x, shape)
        made.meta["val"] = x.meta["val"].reshape(shape)
        return made

    width = backward.meta["val"].shape[1]
    if type(width) is int and width > 0:
        total.target = aten.index_add.default
        total.args = others[0], 0, reshaped(ids, [-1]), reshaped(gradient, [-1, width])
        backward.graph.erase_node(backward)


def respell(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target is aten.native_batch_norm_backward.default:
            _drop_empty_statistics(node)
        elif node.target is aten.embedding_dense_backward.default:
            _add_rows_in_place(node)
        elif node.target in _MAX_POOLS:
            _drop_indices(node)
        elif node.target is aten._scaled_dot_product_flash_attention_for_cpu_backward.default:
            *tensors, _sums, dropout, is_causal = node.args
            if not dropout:
                _stand_in(node, stand_ins.attention_gradient, *tensors, is_causal)
    for node in list(graph.nodes):
        if node.target is aten.native_dropout.default:
            _respell_dropout(node)
        elif node.target in _NORMS:
            _respell_norm(node)


def restore_results(forward: fx.Graph) -> None:
    """The forward pass has no need of what `respell` has spelled again."""
    for node in forward.nodes:
        if node.meta.pop(RESPELLED, False):
            node.target, node.args = operator.getitem, (producer(node.args[1]), 0)


def mark_inner_layouts(graph: fx.Graph) -> None:
    """The results of convolutions keep their channels innermost, if only the engine reads them."""
    hidden: set[fx.Node] = set()  # Those that it alone reads, through any views.
    harmless: set[fx.Node] = set()  # As users.
    for node in reversed(graph.nodes):
        if harmless.issuperset(node.users):
            hidden.add(node)
        if _takes_any_layout(node) and (node in hidden or producer(node).target not in VIEWS):
            harmless.add(node)
    following: set[fx.Node] = set()
    for node in graph.nodes:
        follows = node.target not in VIEWS and not following.isdisjoint(node.all_input_nodes)
        if not follows and node.target not in _CONVOLUTIONS:
            continue
        if producer(node).target is aten.convolution_backward.default and node.args[1] in (1, 2):
            continue
        x = node.meta.get("val")
        if is_tensor(node) and (x.dim() < 3 or gpu.is_gpu(x.device) or not strides.has_example(x)):
            continue
        following.add(node)
        if (
            is_tensor(node)
            and node in hidden
            and strides.example(x.shape[1]) >= _LEAST_INNER_CHANNELS
        ):
            node.meta[INNER] = strides.in_order(x, strides.channels_last_order(x.dim()))


def _takes_any_layout(node: fx.Node) -> bool:
    if node.target in STORES or support.is_random(node) or node.op != "call_function":
        return False
    return (
        node.target in (operator.getitem, aten.sym_size.int)
        or support.why_unsupported(node) is None
    )
