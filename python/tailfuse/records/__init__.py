"""KernelIndex records: reading, checking, ranking and drawing them. Internal."""
