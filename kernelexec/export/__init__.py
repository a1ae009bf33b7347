"""Writes cells and their results as a notebook that re-runs in stock Jupyter."""
