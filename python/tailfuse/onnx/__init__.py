"""ONNX models as tailfuse graphs. Only `reading` and `tensors` need the onnx package."""
