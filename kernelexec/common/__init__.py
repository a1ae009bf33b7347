"""Small things that every layer uses. They depend on nothing else of kernelexec but its errors."""
