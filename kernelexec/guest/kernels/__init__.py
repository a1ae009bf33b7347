"""The three kernels, and what they share."""
