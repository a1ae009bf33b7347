"""A kernel that starts as a program: in a container, or when its variables or packages matter from the start."""

import gc
import json
import os
import sys

from ..constants import PACKAGES, R_PACKAGES, WORKSPACE
from .base import load_kernel


def main() -> None:
    request = json.loads(sys.argv[1])
    for descriptor in request["descriptors"]:
        os.set_inheritable(descriptor, False)
    gc.disable()  # Imports leave next to no garbage.
    kernel = load_kernel(request["language"])
    has_packages = os.path.exists(PACKAGES) or os.path.exists(R_PACKAGES)
    if "preload" in request and not (has_packages or request["unforked"]):
        variables = dict(os.environ)
        os.chdir("/")  # As in a template, out of reach of any settings that a workdir has.
        kernel.preload(request["preload"])
        os.chdir(WORKSPACE)
        os.environ.update(variables)
    gc.enable()
    kernel.serve(request)
