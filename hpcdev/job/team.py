"""Agreement among the ranks of a node: the one thing it takes is `exchange`."""

from typing import Any

from hpcdev.errors import HpcdevError


class PeerFailed(HpcdevError):
    """Another rank failed, so this one cannot go on."""


class Team:
    """A team of one. `meeting.Meeting` and `mpi.NodeTeam` are the larger kinds."""

    def __init__(self, me: int, members: list[int] | None = None) -> None:
        self.me = me
        self.members = members or [me]

    def exchange(self, payload: Any) -> dict[int, Any]:
        """Give one value that JSON can carry, and get every member's, by local rank."""
        return {self.me: payload}

    def leave(self, error: HpcdevError | None = None) -> None:
        """End this rank's part. With an error, the others stop waiting and show it."""
