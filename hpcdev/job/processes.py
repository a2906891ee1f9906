"""What /proc says about other processes. One that has ended, or is root's, says nothing."""

import os
from collections.abc import Mapping


def started_with(pid: int, variables: Mapping[str, str]) -> bool:
    """Whether it had them all when it began. What a shell exports later does not show."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            entries = set(file.read().split(b"\0"))
    except OSError:
        return False
    return all(os.fsencode(f"{name}={value}") in entries for name, value in variables.items())


def parent_and_start(pid: int) -> tuple[int, int]:
    """The start time tells a process from a later one with its pid."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return int(fields[1]), int(fields[19])
    except (OSError, IndexError, ValueError):
        return 0, 0
