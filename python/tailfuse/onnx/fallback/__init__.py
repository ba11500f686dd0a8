"""Running what the engine lacks in ONNX Runtime. Only a model that needs it imports this."""
