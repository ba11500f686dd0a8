"""What `tailfuse bench` measures, and how. Internal."""
