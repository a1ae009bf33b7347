"""E2B's API: the control routes, and those of a sandbox's cells, files and commands. Each sandbox is a session."""
