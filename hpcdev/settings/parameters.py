"""Find hpcdev's keys in a parameter file or a mapping, among a simulation's own."""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from hpcdev.errors import SettingsError
from hpcdev.settings.spelling import fold, suggest, within
from hpcdev.settings.table import BY_FOLD, TABLE, Layer, parse

if TYPE_CHECKING:
    from hpcdev import yamlfile

_SECTION = "hpcdev"
_DEVICE_KEYS = [name for name in BY_FOLD if name.startswith("device")]


class _Item(NamedTuple):
    """A key of a file or of a mapping. Its value is looked at only if the key is ours."""

    key: str
    where: str
    value: Callable[[], object]
    items: Callable[[], "list[_Item] | None"]  # None if the value is no mapping


def from_file(path: str, host: str, warnings: list[str]) -> list[Layer]:
    """The file's layers for this host, weakest first."""
    from hpcdev import yamlfile  # PyYAML loads only for those who have a file

    file = yamlfile.load(path)
    try:
        documents = file.documents()
    except yamlfile.NotYaml:
        _refuse_key_value_lines(file)
        raise
    top = []
    for document in documents:
        items = _node_items(file, document)
        if items is None:
            raise SettingsError(
                f"{file.at(document.line)}: expected `key: value` lines, not a "
                f"{'list' if document.kind == 'sequence' else 'plain text'}. "
                "For example: `deviceOffset: 0`."
            )
        top += items
    return _layers(top, path, host, warnings)


def from_mapping(mapping: Mapping[Any, Any], host: str, warnings: list[str]) -> list[Layer]:
    return _layers(_mapping_items(mapping) or [], "the mapping", host, warnings)


def _node_items(file: "yamlfile.File", node: "yamlfile.Node") -> list[_Item] | None:
    if node.kind != "mapping":
        if node.text:
            _refuse_key_value_lines(file)
        return [] if node.kind == "scalar" and node.text is None else None

    def item(entry: "yamlfile.Entry") -> _Item:
        return _Item(
            entry.key,
            file.at(entry.line),
            lambda: file.plain(entry.value),
            lambda: _node_items(file, entry.value),
        )

    return [item(entry) for entry in file.entries(node)]


def _mapping_items(mapping: object) -> list[_Item] | None:
    if not isinstance(mapping, Mapping):
        return [] if mapping is None else None

    def item(key: object, value: object) -> _Item:
        return _Item(str(key), "the mapping", lambda: value, lambda: _mapping_items(value))

    return [item(key, value) for key, value in mapping.items()]


def _refuse_key_value_lines(file: "yamlfile.File") -> None:
    pattern = r"^[ \t]*([A-Za-z][\w-]*)(?:[ \t]*=[ \t]*|[ \t]+)([^\s:=#][^\n#]*)"
    found = [m for m in re.finditer(pattern, file.text, re.MULTILINE) if fold(m[1]) in BY_FOLD]
    if found:
        lines = [f"  {BY_FOLD[fold(m[1])].key}: {m[2].strip()[:80]}" for m in found[: len(TABLE)]]
        line = file.text.count("\n", 0, found[0].start()) + 1
        raise SettingsError(
            f"{file.at(line)}: YAML needs a colon between a key and its value. Write:\n"
            + "\n".join([f"{_SECTION}:", *lines])
        )


def _layers(top: list[_Item], name: str, host: str, warnings: list[str]) -> list[Layer]:
    sections = [item for item in top if fold(item.key) == _SECTION]
    if len(sections) > 1:
        raise _repeated(sections[1], sections[0].where)
    ours = [item for item in top if fold(item.key) in BY_FOLD]
    read = [] if sections else [item for item in ours if fold(item.key) in _DEVICE_KEYS]
    # Beside a section, a `logLevel` at the top is the simulation's. A device key hardly is.
    unread = [
        item
        for item in top
        if item not in read
        and (fold(item.key) in _DEVICE_KEYS or (not sections and _ours_by_name(item)))
    ]
    warnings += [
        f"{item.where}: {item.key} is not read at the top level. If it is meant for hpcdev, "
        f"move it under `{_SECTION}:`."
        for item in unread
    ]
    if sections:
        return _section(sections[0], host)
    for item in top:
        _refuse_near_miss(item)
    if not read and not unread:
        warnings.append(f"{name} has none of hpcdev's keys. They go under `{_SECTION}:`.")
    return [_layer(read)]


def _ours_by_name(item: _Item) -> bool:
    return fold(item.key) in BY_FOLD or fold(item.key) == "hosts"


def _refuse_near_miss(item: _Item) -> None:
    name = fold(item.key)
    if name in BY_FOLD or not 5 <= len(name) <= 17 or len({"d", "e", "v"} & set(name)) < 2:
        return
    for known in (*_DEVICE_KEYS, _SECTION):
        # Two edits turn the short names into honest words: deviceMass, serviceCount.
        if within(name, known, 2 if name.startswith("dev") and len(known) > 9 else 1):
            meant = BY_FOLD[known].key if known in BY_FOLD else known
            raise SettingsError(
                f"{item.where}: unknown key {item.key!r}. Did you mean {meant}? If it is the "
                f"simulation's own, put hpcdev's keys under `{_SECTION}:`."
            )


def _section(section: _Item, host: str) -> list[Layer]:
    items = _inside(section)
    hosts = [item for item in items if fold(item.key) == "hosts"]
    if len(hosts) > 1:
        raise _repeated(hosts[1], hosts[0].where)
    layers = [_layer([item for item in items if item not in hosts])]
    if hosts:
        from hpcdev.settings import hostnames

        seen: dict[str, str] = {}
        for pattern in _inside(hosts[0]):
            if pattern.key in seen:
                raise _repeated(pattern, seen[pattern.key])
            seen[pattern.key] = pattern.where
            layer = _layer(_inside(pattern))  # a mistake shows on every host, not just on its own
            if hostnames.matches(pattern.key[:1000], host):
                layers.append(layer)
    return layers


def _inside(item: _Item) -> list[_Item]:
    items = item.items()
    if items is None:
        raise SettingsError(f"{item.where}: expected indented `key: value` lines under {item.key}.")
    return items


def _layer(items: list[_Item]) -> Layer:
    layer: Layer = {}
    for item in items:
        setting = BY_FOLD.get(fold(item.key))
        if setting is None:
            hint = suggest(item.key, [*(s.key for s in TABLE), "hosts"])
            if fold(item.key) == "hosts":
                hint = "One host's settings cannot hold more hosts."
            raise SettingsError(f"{item.where}: unknown key {item.key[:80]!r}. {hint}")
        if setting.key in layer:
            raise _repeated(item, layer[setting.key].source)
        layer[setting.key] = parse(setting, item.value(), item.where)
    return layer


def _repeated(item: _Item, first: str) -> SettingsError:
    return SettingsError(f"{item.where}: {item.key} is repeated (first in {first}). Keep one.")
