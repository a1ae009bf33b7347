"""The backend that is a client of `kernelexec serve`. It needs no Linux, and never sends a cell twice."""
