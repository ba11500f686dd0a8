"""The forms of Resize that are one of the engine's own ops, at any extents."""

from tailfuse._core import alike
from tailfuse.frontend import recipes
from tailfuse.onnx.builder import Builder, Value

_OF_PYTORCH = ("align_corners", "half_pixel", "pytorch_half_pixel")


def as_pytorch(
    b: Builder, x: Value, outputs: dict[int, int], scales: dict[int, float], op: str, where: str
) -> Value | None:
    """Linear or cubic, if the engine samples at the same positions."""
    shape = [outputs.get(axis, extent) for axis, extent in enumerate(x.shape)]
    factors = [scales.get(axis, 1.0) for axis in range(x.ndim)]
    if not 3 <= x.ndim <= 5 or b.on_gpu or where not in _OF_PYTORCH or factors[:2] != [1, 1]:
        return None
    if tuple(shape[:2]) != x.shape[:2] or any(n <= 0 for n in (*shape, *x.shape)):
        return None
    if where == "pytorch_half_pixel" and 1 in shape[2:]:
        return None
    pairs = zip(factors, shape, x.shape, strict=True)
    if any(factor != 1 and new == old for factor, new, old in pairs):  # PyTorch would copy it.
        return None
    first = next((i for i in range(2, x.ndim) if not alike([shape[i]], [x.shape[i]])), 0)
    if not first:
        return x
    corners = where == "align_corners"
    scale = factors[first:] if scales and not corners else []
    return b.apply(op, x, shape=shape[first:], align_corners=corners, scale=scale)


def rounded_down(b: Builder, x: Value, outputs: dict[int, int]) -> Value | None:
    """Nearest, where output i of m is input i * n // m of n."""
    shape = [outputs.get(axis, extent) for axis, extent in enumerate(x.shape)]
    if any(n <= 0 for n in (*shape, *x.shape)):
        return None
    changed = [i for i, n in enumerate(shape) if not alike([n], [x.shape[i]])]
    changed = [i for i in changed if i >= 2 or shape[i] != x.shape[i]]
    if not changed:
        return x
    return recipes.gather(b, "upsample", x, x.ndim - changed[0], shape=shape[changed[0] :])
