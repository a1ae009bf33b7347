"""A kernel that starts as a program: in a container, or when its variables or packages matter from the start."""

import json
import os
import sys

from .base import load_kernel


def main() -> None:
    request = json.loads(sys.argv[1])
    for descriptor in request["descriptors"]:
        os.set_inheritable(descriptor, False)
    load_kernel(request["language"]).serve(request)
