"""The sandbox's side of a snapshot. Its parts are written and opened here, and are only bytes to the host."""
