"""What runs inside the image, under its own Python. It imports nothing from the rest of kernelexec.

It has no log. What goes wrong is raised, reported in a reply, or passed over with the reason beside it.
"""
