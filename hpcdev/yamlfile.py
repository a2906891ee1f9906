"""Read YAML as people save and type it, within limits, keeping every scalar as text.

PyYAML's own types would turn `010` into 8, `1:2` into 62 and `0000:07:00.0` into 420.0, stumble
on a simulation's tags, and drop repeated keys. So only its parser is used. Aliases stay
references: they are followed only under the keys that hpcdev reads.
"""

import codecs
import os
import re
from typing import Any, NamedTuple

from hpcdev import yamlsimple
from hpcdev.errors import SettingsError
from hpcdev.yamlsimple import END, NULLS, Event

MAX_BYTES = 2 * 2**20
MAX_DEPTH = 100
MAX_VALUES = 100_000
MAX_EXPANSION = 20_000
MAX_KEY = 1024  # YAML's own limit, for a key without `?`
MAX_DIRECTIVES = 4096  # characters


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
                "If it is a parameter file, put hpcdev's part in a file of its own."
            )
        self.text = _mend(_decode(data))
        self._budget = MAX_EXPANSION
        self._walked: set[Node] = set()

    def at(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def line_of(self, position: int) -> int:
        return self.text.count("\n", 0, position) + 1

    def documents(self) -> list[Node]:
        if (events := yamlsimple.events(self.text)) is not None:
            return self._compose(events)
        self._limit_directives()
        unspaced = r"^([ \t]*[A-Za-z_][\w-]*[ \t]*):(?!\s|//|[^\s{]*:(?:\s|$))"
        spaced = re.sub(unspaced, r"\1: ", self.text, count=MAX_VALUES, flags=re.MULTILINE)
        try:
            events = self._with_any_tab_width(spaced)
        except NotYaml as failure:
            # What looked like `key:value` may be the second line of a simulation's long text.
            if spaced == self.text:
                raise
            try:
                events = self._events(self.text.expandtabs())
            except NotYaml:
                raise failure from None
        return self._compose(events)

    def entries(self, mapping: Node, depth: int = 0) -> list[Entry]:
        """A mapping's own entries, repeats included, then those that `<<` merges in."""
        again = mapping in self._walked  # through an alias
        self._walked.add(mapping)
        self._spend(len(mapping.children) // 2 * again, depth, mapping.line)
        own, merged = [], []
        for key, value in zip(mapping.children[::2], mapping.children[1::2], strict=True):
            name = self._name(key)
            if name == "<<" and value.kind != "scalar":  # not a simulation's `<<: !include x`
                merged += self._merged(value, depth, key.line)
            elif value.kind == "scalar" and value.text is None and ":" in name:
                name, _, text = name.partition(":")  # `{deviceOffset:1}` parses as one key
                own.append(Entry(name, Node("scalar", key.line, text), key.line))
            else:
                own.append(Entry(name, value, key.line))
        taken = {entry.key for entry in own} if merged else set()
        for entries in merged:
            own += [entry for entry in entries if entry.key not in taken]
            taken.update(entry.key for entry in entries)
        return own

    def plain(self, node: Node, depth: int = 0) -> Any:
        """A node as text, None, lists and dicts."""
        self._spend(1 + len(node.text or "") // 100, depth, node.line)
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

    def _name(self, key: Node) -> str:
        """A key that is no text gets a stand-in, so that it counts as unknown, not as absent."""
        if key.text is None:
            return {"scalar": "null", "sequence": "[...]", "mapping": "{...}"}[key.kind]
        if len(key.text) > MAX_KEY:
            raise SettingsError(
                f"{self.at(key.line)}: this key is past the limit of {MAX_KEY} characters. "
                "Shorten it."
            )
        return key.text

    def _merged(self, value: Node, depth: int, line: int) -> list[list[Entry]]:
        sources = value.children if value.kind == "sequence" else [value]
        self._spend(sum(1 + len(source.children) // 2 for source in sources), depth, line)
        if any(source.kind != "mapping" for source in sources):
            raise SettingsError(f"{self.at(line)}: << merges only mappings, as in `<<: *name`.")
        return [self.entries(source, depth + 1) for source in sources]

    def _spend(self, values: int, depth: int, line: int) -> None:
        self._budget -= values
        if self._budget < 0 or depth > MAX_DEPTH:
            raise SettingsError(
                f"{self.at(line)}: with its aliases expanded, hpcdev's part is past the limit of "
                f"{MAX_EXPANSION:,} values or {MAX_DEPTH} levels. Write the values out."
            )

    def _limit_directives(self) -> None:
        # libyaml compares each %TAG with all before it, and copies its prefix at every use.
        total = 0
        for directive in re.finditer(r"^%TAG.*", self.text, re.MULTILINE):
            total += len(directive[0])
            if total > MAX_DIRECTIVES:
                raise SettingsError(
                    f"{self.at(self.line_of(directive.start()))}: the %TAG lines are past the "
                    f"limit of {MAX_DIRECTIVES} characters. Put hpcdev's part in a file of its own."
                )

    def _with_any_tab_width(self, text: str) -> list[Event]:
        # Tabs alone indent the same at any width. Beside spaces they may not, so try the usual
        # widths, and accept the file if those that make sense of it agree on the nesting.
        tabbed = "\t" in text and re.search(r"^ *\t[ \t]*[^\s#]", text, re.MULTILINE)
        if not (tabbed and re.search(r"^\t* [ \t]*[^\s#]", text, re.MULTILINE)):
            return self._events(text.expandtabs())
        readings, failures = [], []
        for width in (8, 4, 2):
            try:
                readings.append(self._events(text.expandtabs(width)))
            except NotYaml as failure:
                failures.append(failure)
        if not readings:
            raise failures[0]
        if len({tuple(event[0] for event in reading) for reading in readings}) > 1:
            line = text.count("\n", 0, tabbed.start()) + 1
            raise SettingsError(
                f"{self.at(line)}: tabs and spaces are mixed, and the nesting depends on how "
                "wide a tab is. Indent with spaces."
            )
        return readings[0]

    def _events(self, text: str) -> list[Event]:
        """The parse as a flat list."""
        import yaml

        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        events: list[Event] = []
        depth = 0
        try:
            for count, event in enumerate(yaml.parse(text, Loader=loader)):
                line = event.start_mark.line + 1 if event.start_mark else 1
                if isinstance(event, yaml.ScalarEvent):
                    null = not event.style and event.value in NULLS
                    events.append(("scalar", line, event.anchor, None if null else event.value))
                elif isinstance(event, yaml.AliasEvent):
                    events.append(("alias", line, event.anchor, None))
                elif isinstance(event, yaml.CollectionStartEvent):
                    kind = "mapping" if isinstance(event, yaml.MappingStartEvent) else "sequence"
                    events.append((kind, line, event.anchor, None))
                    depth += 1
                elif isinstance(event, yaml.CollectionEndEvent):
                    events.append(END)
                    depth -= 1
                if depth > MAX_DEPTH or count > MAX_VALUES:
                    raise SettingsError(
                        f"{self.at(line)}: past the limit of {MAX_DEPTH} levels of nesting or "
                        f"{MAX_VALUES:,} values. Put hpcdev's part in a file of its own."
                    )
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            cause = " ".join(filter(None, [error.problem, error.context]))
            if error.context_mark and mark and error.context_mark.line != mark.line:
                cause += f" that starts on line {error.context_mark.line + 1}"
            line = mark.line + 1 if mark else 1
            remedy = "Check the indentation, and quote values that start with * & ! % @ ` [ or {."
            if mark and text.startswith("```", mark.index):
                cause, remedy = "this line is a Markdown fence", "Remove it."
            raise NotYaml(f"{self.at(line)}: not valid YAML: {cause}. {remedy}") from None
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            # libyaml's strings are decoded late, so a bad escape arrives as a ValueError.
            control = re.search(r"[\0-\x08\x0b-\x1f\x7f]", text)
            line = text.count("\n", 0, control.start()) + 1 if control else 1
            cause = f"it has the control character {control[0]!a}" if control else str(error)
            raise NotYaml(f"{self.at(line)}: not valid YAML: {cause}. Is it text?") from None
        return events

    def _compose(self, events: list[Event]) -> list[Node]:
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
    """Undo what editors and pasting do."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\f", "").rstrip("\x1a")
    if not text.isascii():
        for invisible in "\ufeff\u200b":
            text = text.replace(invisible, "")
        for space in "\x85\xa0\u2009\u2028\u2029\u202f":
            text = text.replace(space, " ")
        # Text that was encoded twice has these, and YAML forbids them even in a comment.
        text = re.sub("[\x80-\x9f\ufffe\uffff]+", "\ufffd", text)
    return text
