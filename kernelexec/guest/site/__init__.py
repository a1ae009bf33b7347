"""What every Python of the image runs as it starts, through a .pth file. It must stay quick to import.

The build copies this folder into the image, so a change here needs a new `_RECIPE` in images/store.py.
"""
