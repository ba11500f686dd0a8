"""The `torch.compile` backend. Internal: reach it by name, or through `tailfuse.explain`."""
