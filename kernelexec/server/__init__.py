"""The interpreter over HTTP."""
