"""What the processes of a sandbox agree on."""

import signal

WORKSPACE = "/work"
PACKAGES = "/opt/packages/python"
R_PACKAGES = "/opt/packages/r"
GUEST_FOLDER = "/opt/kernelexec"  # On `sys.path` only so that this package can be imported.
REPORT_POSITION = signal.SIGRTMIN + 7  # On this signal, a kernel writes the running line to its position file.
