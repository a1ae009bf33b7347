"""Python's state in a snapshot: one pickle for each entry, with one memo for all, so that aliases stay aliases.

saving.py and loading.py do the two halves. The other files teach pickle what it does not know.
"""
