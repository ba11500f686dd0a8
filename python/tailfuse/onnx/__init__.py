"""ONNX models as tailfuse graphs. Only reading one, and `standard`, need the onnx package."""
