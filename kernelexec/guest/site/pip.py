"""Lets the kernel know that `pip install` has failed, so that the result can say how packages are added here."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FAILED_INSTALL = "/run/failed-install"


def _patch_install(module: "Any") -> None:
    original = module.InstallCommand.main

    def main(command: "Any", arguments: "list[str]") -> "Any":
        exit_code = original(command, arguments)
        if exit_code and os.access(os.path.dirname(FAILED_INSTALL), os.W_OK):
            open(FAILED_INSTALL, "w").close()
        return exit_code

    module.InstallCommand.main = main


PATCHES = {"pip._internal.commands.install": _patch_install}
