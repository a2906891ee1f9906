"""Whether an MPS control daemon already serves this process."""

import os

from hpcdev.errors import HpcdevError

PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
CONTROL = "nvidia-cuda-mps-control"


def require_control_program() -> None:
    if not any(os.access(os.path.join(path, CONTROL), os.X_OK) for path in os.get_exec_path()):
        raise HpcdevError(
            f"mps is set, but {CONTROL} is not on PATH. It comes with the driver's compute "
            "utilities: add it, or run without mps."
        )


def pipe_directory() -> str:
    return os.environ.get(PIPE_VARIABLE) or "/tmp/nvidia-mps"


def daemon_pid(directory: str) -> int | None:
    """The pid of a live daemon. Its sockets prove nothing: they outlast a crash."""
    try:
        # Anyone can make /tmp/nvidia-mps, so this may be a link, a pipe or junk.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        fd = os.open(os.path.join(directory, f"{CONTROL}.pid"), flags)
        try:
            pid = int(os.read(fd, 32))
        finally:
            os.close(fd)
    except (OSError, ValueError):
        return None
    return pid if pid > 0 and os.path.exists(f"/proc/{pid}") else None


def is_control_program(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return file.read().partition(b"\0")[0].endswith(CONTROL.encode())
    except OSError:
        return False


def running() -> bool:
    return daemon_pid(pipe_directory()) is not None
