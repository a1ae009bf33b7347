"""The exceptions. Whatever a cell does is a `Result`; these are for everything else."""


class KernelExecError(Exception):
    """The root of every error that kernelexec raises."""


class InputError(KernelExecError, ValueError):
    """A setting, language, file name or other input was refused."""


class SandboxError(KernelExecError):
    """A sandbox could not be had."""


class ImageError(SandboxError):
    """An image could not be built."""


class PackageError(KernelExecError):
    """Extra packages could not be installed."""


class CapacityError(KernelExecError):
    """The pool and its queue are full, or memory is short. Nothing ran, so it is safe to try again."""


class ClosedError(KernelExecError):
    """The interpreter or session is closed, has expired, or went with its machine."""


class UnknownSessionError(ClosedError):
    """No session has that id."""

    def __init__(
        self, message: str = "There is no such session. It may have been closed, or have expired. Start a new one."
    ) -> None:
        super().__init__(message)


class MissingFileError(InputError, FileNotFoundError):
    """The workspace has no regular file of that name."""


class NotebookError(InputError):
    """A notebook could not be read or written."""


class SnapshotError(InputError):
    """A snapshot could not be written or opened. A session that was being saved is as it was."""


class RemoteError(KernelExecError):
    """A server or cluster node could not be reached, or refused the caller."""
