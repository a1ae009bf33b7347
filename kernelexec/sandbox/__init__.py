"""Sandboxes: a small protocol, the runtimes behind it, and their limits, files and network."""
