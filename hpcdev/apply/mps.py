"""An MPS server of the launch's own. `mps_keeper.py` starts it and sees to its end."""

import fcntl
import os
import sys
from contextlib import suppress

from hpcdev import locks
from hpcdev.errors import HpcdevError
from hpcdev.job.team import Team
from hpcdev.node import mask, mps
from hpcdev.node.gpu import Gpu

_START_LIMIT = 45


def site_server_answers() -> bool:
    """A pid file can outlive its daemon, and the pid be reused."""
    pid = mps.daemon_pid(mps.pipe_directory())
    if pid is None:
        return False
    if mps.is_control_program(pid):  # ranks that ask the daemon at once may be refused (580)
        return True
    import subprocess

    try:
        done = subprocess.run(
            [mps.CONTROL], input=b"get_server_list\n", capture_output=True, timeout=10
        )
    except subprocess.TimeoutExpired:
        return False
    except OSError:  # no control program in this container: the live pid must do
        return True
    return done.returncode == 0


class Server:
    """Make it early: the first rank's keeper then loads Python while the ranks choose GPUs."""

    def __init__(self, team: Team) -> None:
        self._team, self._leader = team, min(team.members)
        self._keeper = _Keeper() if team.me == self._leader else None

    def join(self, own: list[Gpu]) -> tuple[dict[str, str], set[str], int]:
        """Collective. Returns a client's variables, the UUIDs served, and the lease to keep open.

        The server gets only the GPUs in use, since it makes a context on each that it is given.
        """
        team = self._team
        wanted = team.exchange([gpu.uuid for gpu in own])
        served = list(dict.fromkeys(uuid for rank in sorted(wanted) for uuid in wanted[rank]))
        directory, lease = "", None
        try:
            if self._keeper:
                directory = _private_directory()
                lease = _lease(directory)
                self._keeper.start_daemon(directory, served)
            directory = team.exchange(directory)[self._leader]
            lease = _lease(directory) if lease is None else lease
            team.exchange(None)  # the leader may not end before every rank has its lease
        except BaseException:
            if lease is not None:
                os.close(lease)
            raise
        return _variables(directory), set(served), lease

    def close(self) -> None:
        """A keeper that has started no daemon ends. One that has goes by the leases."""
        if self._keeper:
            self._keeper.hang_up()


class _Keeper:
    def __init__(self) -> None:
        import subprocess  # only the node's first rank needs it

        program = os.path.join(os.path.dirname(__file__), "mps_keeper.py")
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", program, mps.CONTROL],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # out of reach of the signals that end the ranks
            )
        except OSError as error:
            raise _did_not_start(str(error)) from None

    def start_daemon(self, directory: str, uuids: list[str]) -> None:
        import subprocess

        variables = _variables(directory) | {mask.VARIABLE: ",".join(uuids)}
        order = "\0".join([directory, *map("=".join, variables.items())])
        try:
            answer = self._process.communicate(os.fsencode(order), _START_LIMIT)[0]
        except subprocess.TimeoutExpired:
            raise _did_not_start(f"no answer within {_START_LIMIT} s.") from None
        if not answer.endswith(b"ready\n"):
            raise _did_not_start(answer.decode(errors="replace").strip())

    def hang_up(self) -> None:
        with self._process:  # leaving the block closes the pipes, and waits
            self._process.kill()  # only the half that forks the keeper proper, if it still runs


def _variables(directory: str) -> dict[str, str]:
    return {mps.PIPE_VARIABLE: f"{directory}/pipe", "CUDA_MPS_LOG_DIRECTORY": f"{directory}/log"}


def _private_directory() -> str:
    mps.require_control_program()
    for parent in (os.environ.get("TMPDIR", ""), "/tmp"):
        with suppress(OSError):
            if 0 < len(parent) < 50:  # the server's sockets have 108 bytes for their path
                path = os.path.abspath(f"{parent}/hpcdev-mps-{os.urandom(6).hex()}")
                os.mkdir(path, 0o700)
                return path
    raise HpcdevError("MPS needs a directory in /tmp or TMPDIR, and neither is writable.")


def _lease(directory: str) -> int:
    """The server lives while some process holds a shared lock on its directory."""
    try:
        fd = locks.out_of_the_way(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        raise HpcdevError(
            f"cannot lock the MPS directory {directory}: {error.strerror}. The node's ranks "
            "must share one TMPDIR, on the node's own disk."
        ) from None
    return fd


def _did_not_start(cause: str) -> HpcdevError:
    return HpcdevError(f"MPS did not start: {cause}\nCorrect that, or run without mps.")
