"""Limits on memory, processes and CPU: cgroups, or a watchdog where there are none."""
