"""What stands behind an interpreter: this machine, a server, or a Ray cluster."""
