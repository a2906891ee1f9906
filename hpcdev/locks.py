"""The node's lock directory. Every user may write there, so nothing in it is trusted."""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

DEFAULT_PATHS = ("/run/lock/hpcdev", "/tmp/hpcdev")

# Shell scripts reuse descriptors 3 to 9, and a closed standard stream leaves 0 to 2 free.
# From 64 the kernel must grow its table, which takes a process with threads some 15 ms.
_FIRST_SAFE_FD = 30


def out_of_the_way(fd: int) -> int:
    """Move a descriptor to a number that the wrapped program will not reuse by accident."""
    try:
        moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _FIRST_SAFE_FD)
    except OSError:  # a very low limit on open files
        return fd
    os.close(fd)
    return moved


def _try_lock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class LockDir:
    """An open directory. All access goes through its descriptor and follows no symlink."""

    def __init__(self, path: str, create: bool) -> None:
        self.path = os.path.normpath(path)  # a trailing slash would defeat O_NOFOLLOW
        if create and not os.path.lexists(self.path):
            _make_shared(self.path)
        if os.path.islink(self.path):
            raise OSError(0, "it is a symbolic link", self.path)
        self.fd = out_of_the_way(os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))

    def close(self) -> None:
        os.close(self.fd)

    @contextmanager
    def turn(self, limit: float) -> Iterator[bool]:
        """Keep other processes out for a moment. Yields False if that took too long."""
        deadline = time.monotonic() + limit
        pause, locked = 0.0005, False
        with suppress(OSError):  # NFS and Lustre may refuse to lock a directory
            while not (locked := _try_lock(self.fd, fcntl.LOCK_EX)) and time.monotonic() < deadline:
                time.sleep(pause)
                pause = min(pause * 1.1, 0.02)
        try:
            yield locked
        finally:
            if locked:
                fcntl.flock(self.fd, fcntl.LOCK_UN)

    def names(self) -> list[str]:
        try:
            return os.listdir(self.fd)
        except OSError:  # it was removed under us
            return []

    def create_locked(self, name: str, content: bytes) -> int:
        """Make a new file and lock it. The lock lasts until every copy of the descriptor closes."""
        # Private until locked, so that no other user can get in first.
        fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.fd)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            os.fchmod(fd, 0o644)
        except OSError:
            os.close(fd)
            self.remove(name)
            raise
        with suppress(OSError):  # on a full disk the lock works without its label
            os.write(fd, content)
        return out_of_the_way(fd)

    def read_if_locked(self, name: str) -> tuple[os.stat_result, bytes] | None:
        """The status and first bytes of a regular file that some live process has locked."""
        try:
            if not stat.S_ISREG(os.stat(name, dir_fd=self.fd, follow_symlinks=False).st_mode):
                return None
            fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self.fd)
        except OSError:
            return None
        try:
            return None if _try_lock(fd, fcntl.LOCK_SH) else (os.fstat(fd), os.read(fd, 200))
        except OSError:
            return None
        finally:
            os.close(fd)

    def remove(self, name: str) -> None:
        with suppress(OSError):  # in a sticky directory, only a file's owner may
            os.unlink(name, dir_fd=self.fd)


def _make_shared(path: str) -> None:
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    # mkdir then chmod would leave a moment in which another user finds the directory unusable,
    # moves on to the next one, and never sees this one's locks.
    umask = os.umask(0)
    try:
        with suppress(FileExistsError):
            os.mkdir(path, 0o1777)
    finally:
        os.umask(umask)


def open_directory(path: str | None, create: bool = True) -> LockDir:
    """Open `path`, or the first usable default. Raises OSError."""
    if path is not None:
        return LockDir(path, create)
    preferred, fallback = DEFAULT_PATHS
    with suppress(OSError):
        # If root made it where users cannot, their next jobs would miss the holds in the fallback.
        anyone_may = bool(os.stat(os.path.dirname(preferred)).st_mode & stat.S_IWOTH)
        directory = LockDir(preferred, create and anyone_may)
        if os.access(preferred, os.W_OK | os.X_OK):
            return directory
        directory.close()
    return LockDir(fallback, create)
