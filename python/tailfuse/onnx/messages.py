"""ONNX's protobuf classes, without the rest of the onnx package.

Importing that takes half a second or more, and most models need none of it.
"""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailfuse._locks import importing


def package() -> Any:
    """The whole onnx package."""
    with importing:
        import onnx

    return onnx


def failures() -> tuple[type[Exception], ...]:
    """What onnx's C++ raises for a model that it cannot follow."""
    onnx = package()
    return (
        RuntimeError,
        ValueError,
        IndexError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        onnx.version_converter.ConvertError,
    )


def _generated_module() -> Any:
    """Protobuf gives the same classes to the package, if that runs this file again later."""
    found = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    if found and found.origin and (path := Path(found.origin).with_name("onnx_ml_pb2.py")).exists():
        spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", path)
        if spec and spec.loader:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return module
    return package()


if TYPE_CHECKING:
    import onnx as pb
else:
    pb = _generated_module()

__all__ = ["failures", "package", "pb"]
