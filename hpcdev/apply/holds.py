"""Who holds which GPU: one locked file for each rank and GPU in the lock directory.

The kernel ends a lock with its last process, so a file that is not locked means nothing, and
whoever may remove it does. The name is KEY.KIND.LAUNCH.LOCAL_RANK.PID.RANDOM; the content is
only a label for people. Releases of hpcdev meet here, so the form must stay.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hpcdev import locks, log
from hpcdev.errors import HpcdevError
from hpcdev.node.gpu import Gpu

_NAME = (
    r"([0-9a-f-]{1,64})\.(shared|reserved)\.([0-9a-z-]{1,64})"
    r"\.([0-9]{1,9})\.([0-9]{1,9})\.[0-9a-f]+"
)
_PATIENCE = {False: 5.0, True: 30.0}  # for the directory's lock, by whether the job reserves


class Hold(NamedTuple):
    name: str
    key: str  # the GPU's
    reserved: bool
    launch: str
    local_rank: int
    pid: int
    uid: int
    since: float
    job: str  # the scheduler's id, or empty
    command: str

    @property
    def user(self) -> str:
        import pwd

        try:
            return log.printable(pwd.getpwuid(self.uid).pw_name)
        except KeyError:
            return str(self.uid)

    def describe(self) -> str:
        job = f"job {self.job}, " if self.job else ""
        verb = "reserved" if self.reserved else "in use"
        return f"{verb} by {self.user} ({job}process {self.pid}, {self.command})"


def scan(directory: locks.LockDir, sweep: bool = False) -> list[Hold]:
    found = []
    for name in directory.names():
        match = re.fullmatch(_NAME, name)
        live = directory.read_if_locked(name) if match else None
        if match and live:
            status, content = live
            job, _, command = map(log.printable, content.decode(errors="replace").partition("\n"))
            key, kind, launch, rank, pid = match.groups()
            numbers = int(rank), int(pid), status.st_uid, status.st_mtime
            found.append(Hold(name, key, kind == "reserved", launch, *numbers, job, command))
        elif match and sweep:
            directory.remove(name)
    return found


class Ledger:
    """This rank's holds. A job that does not reserve goes on without them where it must."""

    def __init__(self, launch: str, local_rank: int, label: str) -> None:
        """Until `open`, it sees no holds and takes none."""
        self.launch = launch
        self.trouble: str | None = None
        self._reserve = False
        self._owner = f"{launch}.{local_rank}.{os.getpid()}"
        self._label = os.fsencode(label)[:200]
        self._held: dict[str, tuple[str, int]] = {}  # by GPU key: name and descriptor
        self._directory: locks.LockDir | None = None
        self._path: str | None = None

    def open(self, lock_dir: str | None, reserve: bool) -> None:
        self._reserve = reserve
        try:
            self._directory = locks.open_directory(lock_dir)
            self._path = self._directory.path
        except OSError as error:
            self._path = lock_dir or error.filename
            self._cannot(error.strerror)

    def _cannot(self, cause: str | None) -> None:
        self.trouble = f"cannot use the lock directory {self._path}: {cause}"
        if self._reserve:
            raise HpcdevError(
                f"{self.trouble}. reserve needs it: set lockDir to a directory on the node's own "
                "disk that every user may write (mode 1777)."
            )
        log.debug(f"{self.trouble}; going on without holds")

    @contextmanager
    def turn(self) -> Iterator[list[Hold]]:
        """Every live hold, with other ranks and jobs kept out until the block ends."""
        if self._directory is None:
            yield []
            return
        with self._directory.turn(_PATIENCE[self._reserve]) as alone:
            if not alone:
                self._cannot("another process keeps it locked, or its file system has no locks")
            yield scan(self._directory, sweep=alone)

    def take(self, gpus: list[Gpu]) -> None:
        """Call it within a `turn`."""
        for gpu in gpus:
            if self._directory is not None and gpu.key not in self._held:
                kind = "reserved" if self._reserve else "shared"
                name = f"{gpu.key}.{kind}.{self._owner}.{os.urandom(4).hex()}"
                try:
                    self._held[gpu.key] = name, self._directory.create_locked(name, self._label)
                except OSError as error:
                    self._cannot(error.strerror)

    def keep_only(self, gpus: list[Gpu]) -> None:
        for key in self._held.keys() - {gpu.key for gpu in gpus}:
            name, fd = self._held.pop(key)
            if self._directory is not None:
                self._directory.remove(name)  # a forked child's copy must not keep the hold
            os.close(fd)

    def outlast_exec(self) -> None:
        for _, fd in self._held.values():
            os.set_inheritable(fd, True)

    def close(self) -> None:
        self.keep_only([])
        if self._directory is not None:
            self._directory.close()
            self._directory = None
