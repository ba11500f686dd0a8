"""Runs a convolution or linear layer and its tail of activations, pools and norms as one kernel."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tailfuse import _extras
from tailfuse._core import Error, empty_cache
from tailfuse._locks import importing
from tailfuse._ports import Port
from tailfuse._program import Program, load
from tailfuse.onnx.session import InferenceSession

if TYPE_CHECKING:
    from tailfuse._profile import Profile
    from tailfuse._report import Report

__version__ = "0.1.0"
__all__ = [
    "Error",
    "InferenceSession",
    "Port",
    "Profile",
    "Program",
    "Report",
    "empty_cache",
    "explain",
    "load",
    "profile",
]
# Serving needs neither, and starts sooner without them.
_ON_DEMAND = {"Profile": "tailfuse._profile", "Report": "tailfuse._report"}


def __getattr__(name: str) -> type:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'tailfuse' has no attribute {name!r}")
    with importing:
        found: type = getattr(import_module(_ON_DEMAND[name]), name)
    return found


def __dir__() -> list[str]:
    return [*globals(), *_ON_DEMAND]


def _model(given: Callable[..., Any] | None, named: dict[str, Any]) -> Callable[..., Any]:
    """Where it is given by position, the keyword `model` is free for one of its inputs."""
    model: Callable[..., Any] | None = named.pop("model", None) if given is None else given
    if not callable(model):
        raise Error(f"the model must be a module or a function, not {type(model).__name__}")
    return model


def explain(
    model: Callable[..., Any] | None = None,
    /,
    *inputs: Any,
    options: Mapping[str, Any] | None = None,
    **named: Any,
) -> "Report":
    """Report what `torch.compile(model, backend="tailfuse")` does with these inputs.

    Keywords other than `options` go to the model.
    It runs a copy: the model, the inputs and the random state stay as they are.
    """
    _extras.require("torch", ["torch"], "explain")
    from tailfuse.torch.explain import explain_model

    return explain_model(_model(model, named), inputs, named, options)


def profile(
    model: Callable[..., Any] | None = None,
    /,
    *inputs: Any,
    options: Mapping[str, Any] | None = None,
    **named: Any,
) -> "Profile":
    """Time each stage of `torch.compile(model, backend="tailfuse")`, and each op left to PyTorch.

    It makes several calls on the CPU. Like `explain`, it runs a copy.
    """
    _extras.require("torch", ["torch"], "profile")
    from tailfuse.torch.profile import profile_model

    return profile_model(_model(model, named), inputs, named, options)
