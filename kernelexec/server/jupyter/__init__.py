"""Jupyter's kernel API, over REST and WebSocket. Each kernel is a session."""
