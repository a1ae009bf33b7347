"""A network namespace that has only loopback, for programs that might dial out."""

import ctypes
import fcntl
import os
import socket
import struct


def isolated(*command):
    """A command line that runs `command` with no network, and ends all that it starts."""
    as_root = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    return ["unshare", *as_root, "--net", "--pid", "--mount-proc", "--kill-child", *command]


def has_only_loopback():
    return not any(name.startswith(("eth", "en", "wl")) for _, name in socket.if_nameindex())


def bring_loopback_up():
    assert has_only_loopback()
    with socket.socket() as probe:
        fcntl.ioctl(probe, 0x8914, struct.pack("16sH22x", b"lo", 0x41))
    ctypes.CDLL(None).prctl(47, 4, 0, 0, 0)  # Drop what --keep-caps kept, which bwrap would refuse.
