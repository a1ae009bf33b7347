"""What runs inside the image, under its own Python. It imports nothing from the rest of kernelexec."""
