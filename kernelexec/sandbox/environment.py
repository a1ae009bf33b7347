"""What a cell finds on every runtime: its variables, and the sizes of its writable folders."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from kernelexec.images.program import ENVIRONMENT, PYTHON_PACKAGES, R_PACKAGES
from kernelexec.sandbox.protocol import Limits

if TYPE_CHECKING:  # bubblewrap/head_start.py cannot wait for it.
    from kernelexec.config import Settings

WRITABLE_FOLDERS = ("/work", "/tmp", "/home/user", "/dev/shm")
# /run has the kernels' own files, so it is apart from the disk: a full disk must not stop the next cell.
RUN_TMPFS_OPTIONS = "size=128m,nr_inodes=50000,mode=755"
_OWN_INODES = 16  # The folders that a sandbox starts with.
_THREAD_POOLS = (
    "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_MAX_THREADS", "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS", "LOKY_MAX_CPU_COUNT", "PYTHON_CPU_COUNT", "R_DATATABLE_NUM_THREADS",
)  # fmt: skip
# Variables that a process or a preloaded library reads only as it starts.
_READ_AT_START = re.compile(
    r"(PYTHON|LD_|LC_|R_|MPL|OMP_|OPENBLAS|MKL_|MALLOC_|GLIBC_|NPY_|NUMEXPR_|PANDAS_|ARROW_|SCIPY_|SKLEARN_|JOBLIB_"
    r"|SM_|PILLOW_|LOKY_|FONTCONFIG_|XDG_|BASH).*|LANG|LANGUAGE|HOME|TMPDIR|MATPLOTLIBRC"
)


def disk_tmpfs_options(limits: Limits) -> str:
    return f"size={limits.disk},nr_inodes={limits.max_files + _OWN_INODES},mode=755"


def base_environment(cpus: int) -> dict[str, str]:
    """The variables that a template starts with. None comes from the host."""
    return {
        **ENVIRONMENT,
        **dict.fromkeys(_THREAD_POOLS, str(cpus)),
        "PATH": f"/run/bin:/home/user/.local/bin:{PYTHON_PACKAGES}/bin:/usr/bin:{R_PACKAGES}/bin",
        # These are named even with no extra packages, as a session may add some.
        "PYTHONPATH": PYTHON_PACKAGES,
        "R_LIBS_SITE": f"{R_PACKAGES}/lib/R/library",
        "PWD": "/work",
        "TZ": "UTC",
        "TERM": "dumb",
        "PAGER": "cat",
        "GIT_PAGER": "cat",
        "MPLBACKEND": "agg",
        "IPYTHONDIR": "/home/user/.cache",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_RETRIES": "1",
        # These two libraries would start a thread in the template.
        "CLI_NO_THREAD": "1",
        "JE_ARROW_MALLOC_CONF": "background_thread:false",
    }


def variables_read_at_start(settings: Settings) -> dict[str, str]:
    """Those of `env=` that a forked kernel would come too late for."""
    return {name: value for name, value in settings.env.items() if _READ_AT_START.fullmatch(name)}


def kernel_environment(settings: Settings) -> dict[str, str]:
    """The variables that a kernel starts with. The rest of `env=` comes with its first cell."""
    variables = base_environment(settings.cpus) | variables_read_at_start(settings)
    if "PYTHONPATH" in settings.env:
        variables["PYTHONPATH"] = ":".join(filter(None, (variables["PYTHONPATH"], PYTHON_PACKAGES)))
    return variables
