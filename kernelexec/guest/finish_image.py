"""The last step of a build. The image is read-only from here on, so its caches are made now."""

import compileall
import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from .home import FONT_LISTS


def _install_site_patches() -> None:
    site_packages = Path(sysconfig.get_path("purelib"))
    source = Path(__file__).with_name("site")
    shutil.copytree(source, site_packages / "_sandbox_site", ignore=shutil.ignore_patterns("__pycache__"))
    (site_packages / "sandbox-site.pth").write_text("import _sandbox_site.startup as s; s.install()\n")


def _configure_git() -> None:
    """So that a commit needs no set-up, and never takes in a cell's own file."""
    ignored = Path("/usr/share/kernelexec/gitignore")
    ignored.write_text(".cell_[0-9]*_*\n")
    options = {
        "user.name": "user",
        "user.email": "user@sandbox.invalid",
        "init.defaultBranch": "main",
        "core.excludesFile": str(ignored),
        "safe.directory": "*",  # A mounted repository belongs to someone else.
    }
    for name, value in options.items():
        subprocess.run(["git", "config", "--system", name, value], check=True)


def _index_character_sets() -> None:
    """glibc's package comes with an empty index. Every program would then parse the whole list as it starts."""
    program = next(Path("/usr").glob("*-conda-linux-gnu/sysroot/usr/sbin/iconvconfig"))
    subprocess.run([program], check=True)


def _archive_locales() -> None:
    """Every program would otherwise open and map twelve files as it starts."""
    program = next(Path("/usr").glob("*-conda-linux-gnu/sysroot/usr/bin/localedef"))
    subprocess.run([program, "--add-to-archive", *Path("/usr/lib/locale").iterdir()], check=True)


def main() -> None:
    os.umask(0o022)
    os.makedirs(FONT_LISTS)
    _install_site_patches()
    _index_character_sets()
    _archive_locales()
    if shutil.which("git"):
        _configure_git()
    # Some packages ship files that are not meant to compile, so failures are passed over.
    compileall.compile_dir(sysconfig.get_path("stdlib"), quiet=2, workers=0, rx=re.compile(r"/tests?/"))
    if shutil.which("fc-cache"):
        subprocess.run(["fc-cache", "--system-only"], check=True)
    if importlib.util.find_spec("matplotlib"):
        os.environ["MPLCONFIGDIR"] = FONT_LISTS
        importlib.import_module("matplotlib.font_manager")
