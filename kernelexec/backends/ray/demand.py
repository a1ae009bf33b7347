"""Tells Ray's autoscaler how many CPUs are wanted. It keeps one request, so all callers add theirs up."""

from __future__ import annotations

import json
import secrets
import time

from ray.autoscaler.sdk import request_resources
from ray.experimental import internal_kv

_PREFIX = b"kernelexec-demand-"
_STALE_SECONDS = 60  # A caller renews its entry every second, unless it has been killed.


class Demand:
    def __init__(self) -> None:
        self.cpus = 0
        self._key = _PREFIX + secrets.token_hex(8).encode()

    def announce(self, cpus: int) -> None:
        """This blocks."""
        if cpus:
            internal_kv._internal_kv_put(self._key, json.dumps([cpus, time.time()]).encode())
        else:
            internal_kv._internal_kv_del(self._key)
        request_resources(sum(map(_cpus_under, internal_kv._internal_kv_list(_PREFIX))))
        self.cpus = cpus


def _cpus_under(key: bytes) -> int:
    cpus, renewed_at = json.loads(internal_kv._internal_kv_get(key) or b"[0, 0]")
    if time.time() - renewed_at < _STALE_SECONDS:
        return int(cpus)
    internal_kv._internal_kv_del(key)
    return 0
