"""A team without MPI: the ranks meet at a socket file in the lock directory.

The lowest rank listens and relays. Unlike plain files, a socket tells at once when a rank dies,
and leaves nothing behind that a later round could mistake for its own.
"""

import json
import os
import selectors
import socket
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hpcdev import locks, ranges
from hpcdev.errors import HpcdevError
from hpcdev.job.team import PeerFailed, Team

ARRIVAL_LIMIT = 60.0
_ROUND_LIMIT = 300.0  # once all are there, a rank may be waiting for the driver
_FAREWELL_LIMIT = 2.0  # a rank that has failed does not wait long to say so
_STALE_AFTER = 600.0
_COME_AGAIN = {"again": True}


class _Line:
    """A connection that carries one JSON value a line."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._file = connection.makefile("rb")

    def send(self, message: Any) -> None:
        with suppress(OSError):  # the next read finds out
            self.socket.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def receive(self, limit: float) -> Any:
        """None if the other side has gone, or says nothing in time."""
        self.socket.settimeout(limit)
        try:
            message = json.loads(self._file.readline(2**24))
        except (OSError, ValueError, RecursionError):
            return None
        return message if isinstance(message, dict) else None

    def close(self) -> None:
        self._file.close()
        self.socket.close()


class Meeting(Team):
    def __init__(
        self,
        me: int,
        members: list[int],
        launch: str,
        lock_dir: str | None,
        limit: float,
        awaited: bool,
    ) -> None:
        """`awaited` says that the others will come whatever they find, and so can be told."""
        super().__init__(me, members)
        self._name = f"meet.{launch}.{os.getuid()}"
        self._lock_dir = lock_dir
        self._limit = limit
        self._lines: list[_Line] = []
        self._ranks: dict[_Line, int] = {}
        self._met = False
        self._awaited = awaited

    def exchange(self, payload: Any) -> dict[int, Any]:
        first, self._met = not self._met, True
        if self.me != self.members[0]:
            return self._follow({"rank": self.me, "payload": payload}, first)
        payloads = {self.me: payload}
        if first:
            self._welcome(payloads)
        else:
            self._gather(payloads, None, _ROUND_LIMIT)
        self._tell_all({"payloads": sorted(payloads.items())})
        return payloads

    def leave(self, error: HpcdevError | None = None) -> None:
        if error:
            cause = str(error) if isinstance(error, PeerFailed) else self._blame(error)
            if self._awaited and not self._met:
                self._met, self._limit = True, _FAREWELL_LIMIT
                with suppress(HpcdevError):
                    if self.me == self.members[0]:
                        self._welcome({self.me: None})
                    else:
                        self._call(time.monotonic() + self._limit)
            self._tell_all({"rank": self.me, "error": cause})
        for line in self._lines:
            line.close()
        self._lines = []

    def _blame(self, error: HpcdevError) -> str:
        return f"local rank {self.me} failed: {error}"

    def _tell_all(self, message: Any) -> None:
        for line in self._lines:
            line.send(message)

    def _follow(self, message: Any, first: bool) -> dict[int, Any]:
        deadline = time.monotonic() + self._limit
        while True:
            if first:
                self._call(deadline)
            self._lines[0].send(message)
            reply = self._lines[0].receive(self._limit + 5 if first else _ROUND_LIMIT + 5)
            if reply != _COME_AGAIN:
                break
            self._lines.pop().close()
            time.sleep(0.02)
        if reply is None:
            raise self._gone(self.members[0])
        if "error" in reply:
            raise PeerFailed(reply["error"])
        return dict(reply["payloads"])

    def _directory(self) -> locks.LockDir:
        try:
            return locks.open_directory(self._lock_dir)
        except OSError as error:
            raise self._no_place(error) from None

    def _address(self, directory: locks.LockDir) -> str:
        return f"/proc/self/fd/{directory.fd}/{self._name}"  # a socket's path has 108 bytes

    def _welcome(self, payloads: dict[int, Any]) -> None:
        directory = self._directory()
        try:
            with self._as_host(directory), socket.socket(socket.AF_UNIX) as listener:
                self._sweep(directory)
                listener.bind(self._address(directory))
                listener.listen(socket.SOMAXCONN)
                try:
                    self._gather(payloads, listener, self._limit)
                finally:
                    directory.remove(self._name)
                    self._turn_away_the_rest(listener)
        except OSError as error:
            raise self._no_place(error, directory.path) from None
        finally:
            directory.close()

    @contextmanager
    def _as_host(self, directory: locks.LockDir) -> Iterator[None]:
        """One meeting of a name at a time: each rank's script may start several programs."""
        name, deadline = f"{self._name}.host", time.monotonic() + self._limit
        while True:
            with directory.turn(5):
                if not directory.read_if_locked(name):
                    directory.remove(name)
                    fd = directory.create_locked(name, b"")
                    break
            if time.monotonic() > deadline:
                raise self._absent(self.members[1:], self._limit)
            time.sleep(0.02)
        try:
            yield
        finally:
            directory.remove(name)
            os.close(fd)

    def _turn_away_the_rest(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        with suppress(OSError):
            while True:
                self._lines.append(_Line(listener.accept()[0]))
        for line in [line for line in self._lines if line not in self._ranks]:
            self._turn_away(line)

    def _turn_away(self, line: _Line) -> None:
        line.send(_COME_AGAIN)
        line.close()
        self._lines.remove(line)

    def _sweep(self, directory: locks.LockDir) -> None:
        """Remove the sockets of ranks that were killed while they waited."""
        for name in directory.names():
            with suppress(OSError):
                if name.startswith("meet."):
                    age = time.time() - os.lstat(name, dir_fd=directory.fd).st_mtime
                    if name == self._name or age > _STALE_AFTER:
                        directory.remove(name)

    def _gather(
        self, payloads: dict[int, Any], listener: socket.socket | None, limit: float
    ) -> None:
        deadline = time.monotonic() + limit
        failure = None
        with selectors.DefaultSelector() as selector:
            for line in self._lines:
                selector.register(line.socket, selectors.EVENT_READ, line)
            if listener:
                selector.register(listener, selectors.EVENT_READ)
            while missing := [rank for rank in self.members if rank not in payloads]:
                ready = selector.select(max(deadline - time.monotonic(), 0))
                if not ready:
                    raise failure or self._absent(missing, limit)
                for key, _ in ready:
                    if listener and key.data is None:
                        self._admit(listener, selector)
                        continue
                    problem = self._hear(key.data, payloads)
                    if problem or key.data not in self._ranks:
                        selector.unregister(key.fileobj)
                    if problem:  # stay a moment for those still on their way, so that they hear why
                        failure = failure or problem
                        deadline = min(deadline, time.monotonic() + _FAREWELL_LIMIT)
        if failure:
            raise failure

    def _admit(self, listener: socket.socket, selector: selectors.BaseSelector) -> None:
        line = _Line(listener.accept()[0])
        if _is_ours(line.socket):
            self._lines.append(line)
            selector.register(line.socket, selectors.EVENT_READ, line)
        else:
            line.close()

    def _hear(self, line: _Line, payloads: dict[int, Any]) -> HpcdevError | None:
        message = line.receive(5) or {}
        rank: Any = message.get("rank", self._ranks.get(line))
        if line not in self._ranks and (rank is None or rank in payloads):
            return None  # it is for the next meeting, or has left without a word
        self._ranks[line] = rank
        if rank not in self.members:
            return PeerFailed(
                f"the node's ranks disagree about who they are: local rank {rank} is not "
                "expected. Give every rank the same localSize and deviceRanks."
            )
        payloads[rank] = message.get("payload")
        if "error" in message:
            return PeerFailed(message["error"])
        return None if message else self._gone(rank)

    def _call(self, deadline: float) -> None:
        directory, pause = self._directory(), 0.001
        try:
            if not os.access(directory.path, os.W_OK):
                raise self._no_place(OSError(0, "it is not writable"), directory.path)
            while time.monotonic() <= deadline:
                if line := self._try_to_connect(directory):
                    self._lines = [line]
                    return
                time.sleep(pause)
                pause = min(pause * 1.1, 0.05)
        finally:
            directory.close()
        raise self._absent(self.members[:1], self._limit)

    def _try_to_connect(self, directory: locks.LockDir) -> _Line | None:
        connection = socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            status = os.lstat(self._name, dir_fd=directory.fd)
            if stat.S_ISSOCK(status.st_mode) and status.st_uid == os.geteuid():
                connection.settimeout(5)
                connection.connect(self._address(directory))
                if _is_ours(connection):
                    return _Line(connection)
        connection.close()
        return None

    def _absent(self, missing: list[int], limit: float) -> HpcdevError:
        return PeerFailed(
            f"local rank {ranges.join(missing)} did not arrive within {limit:g} s, and the "
            "settings need the node's ranks to agree. Every rank must reach hpcdev at about the "
            "same time, with the same lockDir. Leave out ranks that take no GPU with deviceRanks; "
            "a program that runs alone in one rank's shell needs launcher: none."
        )

    def _gone(self, rank: int) -> HpcdevError:
        return PeerFailed(
            f"local rank {rank} ended or stopped answering while the node's ranks were agreeing. "
            "See its output, and the launcher's."
        )

    def _no_place(self, error: OSError, path: str | None = None) -> HpcdevError:
        return HpcdevError(
            f"the node's ranks cannot meet in {path or self._lock_dir or error.filename}: "
            f"{error.strerror}. Set lockDir to a writable directory on the node's own disk."
        )


def _is_ours(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iIi", credentials)[1] == os.geteuid())
