"""The patterns under `hosts`: shell wildcards, with SLURM's numeric ranges in brackets."""

import re
from fnmatch import fnmatchcase

_RANGES = re.compile(r"\[([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*)\]")


def matches(patterns: str, host: str) -> bool:
    """Whether the full or the short name fits one of `gpu[01-16],fat-*`."""
    names = {host.lower(), host.lower().partition(".")[0]}
    each = re.findall(r"(?:\[[^][]*\]|[^,\s])+", patterns.lower())
    return any(_fits(pattern, name) for pattern in each for name in names)


def _fits(pattern: str, name: str) -> bool:
    # To fnmatch, [01-16] would be one character out of 0, 1 and 6.
    rests = {name}
    while bracket := _RANGES.search(pattern):
        head, pattern = pattern[: bracket.start()], pattern[bracket.end() :]
        rests = {
            rest[end:]
            for rest in rests
            for start in range(len(rest))
            if fnmatchcase(rest[:start], head)
            for end in range(start + 1, min(start + 9, len(rest)) + 1)
            if _listed(rest[start:end], bracket[1])
        }
    return any(fnmatchcase(rest, pattern) for rest in rests)


def _listed(digits: str, listing: str) -> bool:
    if not (digits.isascii() and digits.isdigit()):
        return False
    for part in listing.split(","):
        first, _, last = part.partition("-")
        padded = digits == str(int(digits)).zfill(len(first))
        if padded and int(first) <= int(digits) <= int(last or first):
            return True
    return False
