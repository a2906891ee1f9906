"""Parsers of single values, from text or from Python. Each raises ValueError with the cause."""

import os
import re
from collections.abc import Callable

from hpcdev import ranges
from hpcdev.settings.spelling import fold, suggest

Parser = Callable[[object], object]

MAX_LENGTH = 8192


def text(value: object) -> str:
    if value is None:
        raise ValueError("the value is missing")
    if isinstance(value, list | tuple | dict | set):
        raise ValueError("expected a single value")
    if isinstance(value, int) and abs(value) > 2**63:
        raise ValueError("the number is too large")
    written = str(value).strip()
    if len(written) > MAX_LENGTH:
        raise ValueError(f"longer than the limit of {MAX_LENGTH} characters")
    return written


def whole(value: object, least: int = 0, most: int = ranges.LARGEST) -> int:
    """Always decimal: `010` is ten and `4.0` is four."""
    match = re.fullmatch(r"\+?([0-9]{1,18})(\.0*)?", text(value))
    if not match or not least <= int(match[1]) <= most:
        raise ValueError(f"expected a whole number from {least} to {most}")
    return int(match[1])


def positive(value: object) -> int:
    return whole(value, least=1)


def unless(word: str, parse: Parser) -> Parser:
    """Let a word such as `all` stand for None."""

    def parse_or_none(value: object) -> object:
        if isinstance(value, str) and fold(value) == word:
            return None
        try:
            return parse(value)
        except ValueError as error:
            raise ValueError(f"{error}, or '{word}'") from None

    return parse_or_none


def optional(parse: Parser) -> Parser:
    """Let an empty value, or `none`, undo what a weaker source set."""

    def parse_or_none(value: object) -> object:
        empty = value is None or (isinstance(value, str) and value.strip().lower() in ("", "none"))
        return None if empty else parse(value)

    return parse_or_none


def choice(*names: str, **aliases: str) -> Parser:
    known = {fold(name): name for name in names} | aliases

    def parse(value: object) -> str:
        word = text(value)
        if fold(word) not in known:
            raise ValueError(f"not a known value. {suggest(word, names)}")
        return known[fold(word)]

    return parse


def boolean(value: object) -> bool:
    word = fold(text(value))
    if word not in ("true", "yes", "on", "y", "1", "false", "no", "off", "n", "0"):
        raise ValueError("expected true or false")
    return word in ("true", "yes", "on", "y", "1")


def _items(value: object) -> list[str]:
    if isinstance(value, list | tuple | range):
        if len(value) > ranges.LARGEST:
            raise ValueError(f"longer than the limit of {ranges.LARGEST} entries")
        return [text(item) for item in value]
    written = text(value)
    if written.startswith("[") and written.endswith("]"):
        written = written[1:-1]
    return [item.strip() for item in written.split(",") if item.strip()]


def numbers(value: object) -> tuple[int, ...]:
    found = ranges.parse(",".join(_items(value)))
    if not found:
        raise ValueError("the list is empty")
    return found


def gpu_names(value: object) -> tuple[int | str, ...]:
    """Indices, and text that stands for a UUID, a bus id or a model."""
    items = [item for item in _items(value) if item]
    names = [item for item in items if not re.fullmatch(r"[-+0-9.\s]+", item)]
    indices = ranges.parse(",".join(item for item in items if item not in names))
    return (*indices, *names)


def path(value: object) -> str:
    written = os.fsdecode(value) if isinstance(value, os.PathLike) else text(value)
    if "\0" in written:
        raise ValueError("a path cannot hold a NUL character")
    os.fsencode(written)  # a lone surrogate raises a ValueError here rather than in open()
    return os.path.expanduser(written)


_AMOUNT = r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})\s*([a-z]*)"


def size(value: object) -> int:
    """Bytes. GiB and SLURM's G count in 1024s, GB in 1000s."""
    match = re.fullmatch(_AMOUNT, text(value).lower())
    unit = re.fullmatch(r"([kmgt])(i?b?)|b?", match[2]) if match else None
    if not match or not unit:
        raise ValueError("expected an amount of memory, such as 20GiB")
    amount = float(match[1])
    if unit[1]:
        return int(amount * (1000 if unit[2] == "b" else 1024) ** ("kmgt".index(unit[1]) + 1))
    if not unit[0] and 0 < amount < 2**20:
        raise ValueError(f"give a unit, such as {match[1]}GiB or {match[1]}MiB")
    return int(amount)


def seconds(value: object) -> float:
    units = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
    match = re.fullmatch(_AMOUNT, text(value).lower())
    if not match or match[2] not in units:
        raise ValueError("expected seconds, or a time such as 90s, 10m or 2h")
    return float(match[1]) * units[match[2]]
