"""The R kernel."""
