"""Turns a conda prefix at ROOT/usr into a whole root file system."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from kernelexec.images.locales import extract_locale
from kernelexec.images.program import LINKS, SANDBOX_USER

_FILES = {
    "etc/passwd": f"root:x:0:0::/:/bin/false\nuser:x:{SANDBOX_USER}:{SANDBOX_USER}::/home/user:/bin/bash\n",
    "etc/group": f"root:x:0:\nuser:x:{SANDBOX_USER}:\n",
    "etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "etc/hostname": "sandbox\n",
    "etc/resolv.conf": "",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    "etc/protocols": "ip 0 IP\nicmp 1 ICMP\ntcp 6 TCP\nudp 17 UDP\n",
    "etc/os-release": 'NAME="kernelexec"\nID=kernelexec\nPRETTY_NAME="kernelexec image (conda-forge)"\n',
    "etc/timezone": "UTC\n",
}
_INNER_LINKS = {
    "usr/bin/sh": "bash",
    "etc/localtime": "../usr/share/zoneinfo/UTC",
    "etc/mtab": "../proc/self/mounts",
    "etc/ssl/certs/ca-certificates.crt": "../../../usr/ssl/cacert.pem",
}
_HOSTNAME_PROGRAM = """#!/bin/sh
case $1 in -i | -I | --ip-address) echo 127.0.0.1 ;; *) uname -n ;; esac
"""
_MOUNT_POINTS = ("proc", "dev", "run", "tmp", "work", "home/user", "opt/kernelexec", "opt/packages")
# Each regional font has every CJK glyph, so one of the ten is enough.
_UNUSED = (
    "usr/fonts/NotoSansMonoCJK*", "usr/fonts/NotoSansCJK[hjkt]*", "usr/share/man", "usr/share/doc",
    "usr/share/info", "usr/man", "usr/__clobbers__", "usr/*/sysroot/usr/lib64/locale",
    "usr/*/sysroot/usr/share", "usr/fonts/*_WindowsCompatible.ttf", "usr/fonts/Noto*UI-VF.ttf",
)  # fmt: skip
_FONT_FOLDERS = {
    "DejaVu*": "truetype/dejavu",
    "NotoSansCJK*": "opentype/noto",
    "Noto*": "truetype/noto",
    "Ubuntu*": "truetype/ubuntu",
    "*.ttf": "truetype",
}
# Debian's names for fonts that conda-forge has as variable ones.
_FONT_NAMES = {
    "opentype/noto/NotoSansCJK-Regular.ttc": "NotoSansCJKsc-VF.ttf",
    "truetype/noto/NotoSans-Regular.ttf": "NotoSans-VF.ttf",
    "truetype/noto/NotoSerif-Regular.ttf": "NotoSerif-VF.ttf",
    "truetype/noto/NotoSansThai-Regular.ttf": "NotoSansThai-VF.ttf",
}


def complete(root: Path) -> None:
    """Only adds and removes: the files are hard links into the package cache, and must not change."""
    _add_glibc(root)
    _add_system_files(root)
    _remove_unused(root)
    _move_fonts(root)


def remove_outward_links(prefix: Path) -> None:
    """For packages that are not trusted, as `complete` would write through such a link."""
    real_prefix = prefix.resolve()
    for folder, subfolders, files in os.walk(prefix):
        for path in (Path(folder, name) for name in (*subfolders, *files)):
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(real_prefix):
                path.unlink()


def _add_glibc(root: Path) -> None:
    sysroot = next(root.glob("usr/*-conda-linux-gnu/sysroot"))
    shutil.copytree(sysroot / "lib64", root / "usr/lib64", symlinks=True, dirs_exist_ok=True)
    shutil.copytree(sysroot / "usr/lib64/gconv", root / "usr/lib64/gconv")
    locales = sysroot / "usr/lib64/locale"
    shutil.copytree(locales / "C.utf8", root / "usr/lib/locale/C.utf8")
    extract_locale(locales / "locale-archive", "en_US.utf8", root / "usr/lib/locale/en_US.utf8")
    for tool in ("getconf", "getent", "iconv", "ldd", "locale"):
        if not (root / "usr/bin" / tool).exists():
            shutil.copy(sysroot / "usr/bin" / tool, root / "usr/bin")


def _add_system_files(root: Path) -> None:
    loader = next(root.glob("usr/lib64/ld-linux*")).name
    links = _INNER_LINKS | {f"usr/lib/{loader}": f"../lib64/{loader}"}
    for name, target in (links | {name[1:]: target for name, target in LINKS.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if not (root / name).exists():
            (root / name).symlink_to(target)
    for name, text in _FILES.items():
        (root / name).write_text(text)
    hostname = root / "usr/bin/hostname"
    if not os.path.lexists(hostname):  # conda-forge has none.
        hostname.write_text(_HOSTNAME_PROGRAM)
        hostname.chmod(0o755)
    if (root / "usr/bin/7zz").exists():  # conda-forge's `7z` comes without the library that it needs.
        (root / "usr/bin/7z").unlink(missing_ok=True)
        (root / "usr/bin/7z").symlink_to("7zz")
    for name in _MOUNT_POINTS:
        (root / name).mkdir(parents=True, exist_ok=True)


def _remove_unused(root: Path) -> None:
    for path in (path for pattern in _UNUSED for path in list(root.glob(pattern))):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _move_fonts(root: Path) -> None:
    """To where Debian has them, which is where Pillow looks and what scripts name."""
    for pattern, folder in _FONT_FOLDERS.items():
        for font in list(root.glob(f"usr/fonts/{pattern}")):
            (root / "usr/share/fonts" / folder).mkdir(parents=True, exist_ok=True)
            font.rename(root / "usr/share/fonts" / folder / font.name)
    for name, target in _FONT_NAMES.items():
        link = root / "usr/share/fonts" / name
        if (link.parent / target).exists() and not link.exists():
            link.symlink_to(target)
