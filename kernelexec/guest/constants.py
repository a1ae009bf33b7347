"""What the host and the processes of a sandbox agree on."""

WORKSPACE = "/work"
PACKAGES = "/opt/packages/python"
R_PACKAGES = "/opt/packages/r"
GUEST_FOLDER = "/opt/kernelexec"  # On `sys.path` only so that this package can be imported.
REPORT_POSITION = 41  # SIGRTMIN + 7. On this signal, a kernel writes the running line to its position file.

# In the outer sandbox: the root that all sandboxes start from, and where each mounts its own disk.
SANDBOX_ROOT, SCRATCH = "/var/root", "/var/scratch"
# The host's commands about a kernel, to its supervisor or to pid 1.
INTERRUPT, ASK_POSITION, KILL_KERNEL = b"i", b"p", b"x"
KILL_ALL = b"k"
# To a supervisor alone, for the whole process group.
TERMINATE_GROUP, KILL_GROUP = b"t", b"g"
# The form of a display that holds its values, as the text of a JSON object. The host takes it out.
VALUES_FORM = "application/x-kernelexec-values"
CERTIFICATES = "/run/certificates.pem"
# Between the host and a template. A kernel with a supervisor needs no number, as the template does not report its end.
TEMPLATE_IS_READY, SUPERVISED = b"ready", b"-"
# The file of kernels/python/shared_buffer.py. No UTF-8 text has the filler.
UNSENT_HEADER, UNSENT_BYTES, UNSENT_FILLER = 8, 8192, b"\xff"
