"""The onnx package. Importing it takes half a second or more, and most models need none of it."""

from typing import Any

from tailfuse._locks import importing


def imported() -> Any:
    with importing:
        import onnx

    return onnx


def failures() -> tuple[type[Exception], ...]:
    """What onnx raises for a model that it cannot follow."""
    onnx = imported()
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

    return (
        RuntimeError,
        ValueError,
        IndexError,
        DecodeError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        onnx.version_converter.ConvertError,
    )
