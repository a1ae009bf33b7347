"""Notebooks that come in: replaying them, and the kernels that Jupyter can start."""
