"""Whether an MPS control daemon already serves this process."""

import os

PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
CONTROL = "nvidia-cuda-mps-control"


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
