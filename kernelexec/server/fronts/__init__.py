"""Processes that speak HTTP for a busy server. They parse and answer its calls, and it admits and runs them."""
