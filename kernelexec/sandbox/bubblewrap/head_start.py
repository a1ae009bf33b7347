"""Starts a template on a guess, while a command is still importing what it needs to read its settings.

Each of the two takes about half of a cold run. The guess is used only if it proves to be exactly right.
"""

from __future__ import annotations

import json
import logging
import os
import socket
from pathlib import Path

from kernelexec.common.folders import default_cache_dir
from kernelexec.common.sizes import default_cpus
from kernelexec.common.telemetry import ignoring
from kernelexec.images.program import guest_name
from kernelexec.sandbox.bubblewrap.outer import OuterPlan, OuterSandbox
from kernelexec.sandbox.descriptors import socket_pair
from kernelexec.sandbox.environment import base_environment
from kernelexec.sandbox.protocol import Template

_log = logging.getLogger(__name__)
_started: list[OuterSandbox] = []


def begin(language: str) -> None:
    """For the default settings, if this version of kernelexec has run with them before."""
    cache = Path(os.environ.get("KERNELEXEC_CACHE_DIR") or default_cache_dir())
    with ignoring(OSError, _log, "making a head start"):
        guest = max(cache.glob(f"images/standard-*/{guest_name()}"), key=os.path.getmtime, default=None)
        if guest is None:
            return
        outer = OuterSandbox(OuterPlan(guest, base_environment(default_cpus())))
        _started.append(outer)
        template = Template(language, is_warmed_up=False)
        outer.early_templates[template], theirs = socket_pair()
        with theirs:
            socket.send_fds(outer.control, [json.dumps(outer.plan.request_for(template)).encode()], [theirs.fileno()])


def adopt_or_start(plan: OuterPlan) -> OuterSandbox:
    """This blocks."""
    while _started:
        outer = _started.pop()
        if outer.plan == plan:
            return outer
        outer.close()
    return OuterSandbox(plan)
