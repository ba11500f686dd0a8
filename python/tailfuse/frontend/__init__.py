"""What the PyTorch and ONNX front ends share. It imports neither library."""
