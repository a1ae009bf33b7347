"""Where kernelexec keeps its files unless it is told otherwise."""

import os
from pathlib import Path


def default_cache_dir() -> Path:
    # Root's home is closed to the unprivileged user that its sandboxes run as.
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        return Path("/var/cache/kernelexec")
    from platformdirs import user_cache_path

    return user_cache_path("kernelexec")
