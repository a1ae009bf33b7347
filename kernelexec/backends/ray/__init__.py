"""The backend over a Ray cluster, with a local backend on each node."""
