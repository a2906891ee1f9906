"""Read YAML as people save and type it, within limits, keeping every scalar as text.

PyYAML's own types would turn `010` into 8, `1:2` into 62 and `0000:07:00.0` into 420.0, stumble
on a simulation's tags, and drop repeated keys. So only its parser is used. Aliases stay
references: they are followed only under the keys that hpcdev reads.
"""

import codecs
import os
import re
from typing import Any, NamedTuple

import yaml

from hpcdev.errors import SettingsError

MAX_BYTES = 2 * 2**20
MAX_DEPTH = 100
MAX_VALUES = 150_000
MAX_EXPANSION = 20_000

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL")


class Node:
    """A scalar (`text`; None for null), a sequence or a mapping (`children`: key, value, ...)."""

    __slots__ = ("children", "kind", "line", "text")

    def __init__(self, kind: str, line: int, text: str | None = None) -> None:
        self.kind = kind
        self.line = line
        self.text = text
        self.children: list[Node] = []


class Entry(NamedTuple):
    key: str
    value: Node
    line: int


class NotYaml(SettingsError):
    """The text does not parse. Callers may know a likelier cause than the parser's."""


class File:
    """A file's text and, after `documents()`, a way to walk it."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        if len(data) > MAX_BYTES:
            raise SettingsError(
                f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB for a YAML file. "
                "Put hpcdev's part in a file of its own."
            )
        self.text = _mend(_decode(data))
        self._budget = MAX_EXPANSION

    def at(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def documents(self) -> list[Node]:
        # Tabs alone indent the same at any width. Beside spaces they may not, so try the usual
        # widths, and accept the file if those that make sense of it agree.
        tabbed = re.search(r"^ *\t\s*[^\s#]", self.text, re.MULTILINE)
        widths = (8, 4, 2) if tabbed and re.search(r"^ +[^\s#]", self.text, re.MULTILINE) else (8,)
        readings, failures = [], []
        for width in widths:
            try:
                readings.append(self._events(self.text.expandtabs(width)))
            except NotYaml as failure:
                failures.append(failure)
        if readings and all(reading == readings[0] for reading in readings):
            return self._compose(readings[0])
        if tabbed and readings:
            line = self.text.count("\n", 0, tabbed.end()) + 1
            raise SettingsError(
                f"{self.at(line)}: tabs and spaces are mixed, and the nesting depends on how "
                "wide a tab is. Indent with spaces."
            )
        raise failures[0]

    def entries(self, mapping: Node, depth: int = 0) -> list[Entry]:
        """A mapping's own entries, repeats included, then those that `<<` merges in."""
        own, merged = [], []
        for key, value in zip(mapping.children[::2], mapping.children[1::2], strict=True):
            if key.text == "<<":
                for source in value.children if value.kind == "sequence" else [value]:
                    self._spend(1 + len(source.children), depth, key.line)
                    if source.kind == "mapping":
                        merged.append(self.entries(source, depth + 1))
            elif key.text and value.kind == "scalar" and value.text is None and ":" in key.text:
                name, _, text = key.text.partition(":")  # `{deviceOffset:1}` parses as one key
                own.append(Entry(name, Node("scalar", key.line, text), key.line))
            elif key.text is not None:
                own.append(Entry(key.text, value, key.line))
        for entries in merged:
            taken = {entry.key for entry in own}
            own += [entry for entry in entries if entry.key not in taken]
        return own

    def plain(self, node: Node, depth: int = 0) -> Any:
        """A node as text, None, lists and dicts."""
        self._spend(1, depth, node.line)
        if node.kind == "sequence":
            return [self.plain(child, depth + 1) for child in node.children]
        if node.kind == "mapping":
            return {entry.key: self.plain(entry.value, depth + 1) for entry in self.entries(node)}
        if node.text and "\ufffd" in node.text:
            raise SettingsError(
                f"{self.at(node.line)}: this value has characters in an unknown encoding. "
                "Save the file as UTF-8."
            )
        return node.text

    def _spend(self, values: int, depth: int, line: int) -> None:
        self._budget -= values
        if self._budget < 0 or depth > MAX_DEPTH:
            raise SettingsError(
                f"{self.at(line)}: with its aliases expanded, hpcdev's part is past the limit of "
                f"{MAX_EXPANSION:,} values or {MAX_DEPTH} levels. Write the values out."
            )

    def _events(self, text: str) -> list[tuple[str, int, str | None, str | None]]:
        """The parse as a flat list of (kind, line, anchor, text)."""
        events: list[tuple[str, int, str | None, str | None]] = []
        depth = 0
        try:
            for event in yaml.parse(text, Loader=_Loader):
                line = event.start_mark.line + 1
                if isinstance(event, yaml.ScalarEvent):
                    null = not event.style and event.value in _NULLS
                    events.append(("scalar", line, event.anchor, None if null else event.value))
                elif isinstance(event, yaml.AliasEvent):
                    events.append(("alias", line, event.anchor, None))
                elif isinstance(event, yaml.CollectionStartEvent):
                    kind = "mapping" if isinstance(event, yaml.MappingStartEvent) else "sequence"
                    events.append((kind, line, event.anchor, None))
                    depth += 1
                elif isinstance(event, yaml.CollectionEndEvent):
                    events.append(("end", 0, None, None))
                    depth -= 1
                if depth > MAX_DEPTH or len(events) > MAX_VALUES:
                    raise SettingsError(
                        f"{self.at(line)}: past the limit of {MAX_DEPTH} levels of nesting or "
                        f"{MAX_VALUES:,} values. Put hpcdev's part in a file of its own."
                    )
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            cause = " ".join(filter(None, [error.problem, error.context]))
            if error.context_mark and mark and error.context_mark.line != mark.line:
                cause += f" that starts on line {error.context_mark.line + 1}"
            raise NotYaml(
                f"{self.at(mark.line + 1 if mark else 1)}: not valid YAML: {cause}. Check the "
                "indentation, and quote values that start with * & ! % @ or a bracket."
            ) from None
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            # libyaml's strings are decoded late, so a bad escape arrives as a ValueError.
            control = re.search(r"[^\n\t -~\xa0-\ufffd\U00010000-\U0010ffff]", text)
            line = text.count("\n", 0, control.start()) + 1 if control else 1
            cause = f"it has the control character {control[0]!a}" if control else str(error)
            raise NotYaml(f"{self.at(line)}: not valid YAML: {cause}. Is it text?") from None
        return events

    def _compose(self, events: list[tuple[str, int, str | None, str | None]]) -> list[Node]:
        stack = [Node("sequence", 0)]
        anchors: dict[str | None, Node] = {}
        for kind, line, anchor, text in events:
            if kind == "end":
                stack.pop()
            elif kind == "alias":
                if anchor not in anchors:
                    raise SettingsError(
                        f"{self.at(line)}: *{anchor} is an alias without an anchor. "
                        "If it is a pattern, put it in quotes."
                    )
                stack[-1].children.append(anchors[anchor])
            else:
                node = anchors[anchor] = Node(kind, line, text)
                stack[-1].children.append(node)
                if kind != "scalar":
                    stack.append(node)
        return stack[0].children


def read_bytes(path: str, limit: int) -> bytes:
    """At most `limit` + 1 bytes, so that the caller can tell an oversized file."""
    try:
        # Without O_NONBLOCK, opening a named pipe that nobody writes to would never return.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            return file.read(limit + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SettingsError(
            f"cannot read {path!r}: {cause}. Give a path that exists on every node."
        ) from None


def load(path: str) -> File:
    return File(path, read_bytes(path, MAX_BYTES))


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif len(data) > 1 and data[:2].count(0) == 1:  # UTF-16 without its mark
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8"
    return data.decode(encoding, errors="replace")  # Latin-1 in a comment does no harm


def _mend(text: str) -> str:
    """Undo what editors and pasting do, and add the space that `key:value` lacks."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if not text.isascii():
        text = re.sub("[\ufeff\u200b]", "", text)
        text = re.sub("[\x85\xa0\u2009\u2028\u2029\u202f]", " ", text)
    unspaced = r"^([ \t]*[A-Za-z_][\w-]*[ \t]*):(?!\s|//|[^\s{]*:(?:\s|$))"
    return re.sub(unspaced, r"\1: ", text, flags=re.MULTILINE)
