"""Combine the sources of settings, from the site's file up to flags and keywords."""

import os
from collections.abc import Mapping
from typing import Any

from hpcdev.errors import SettingsError
from hpcdev.settings import parameters, values
from hpcdev.settings.spelling import fold, suggest, within
from hpcdev.settings.table import BY_FOLD, TABLE, Given, Layer, Settings, parse

Config = str | os.PathLike[str] | Mapping[Any, Any] | None

_PREFIX = "HPCDEV_"
_FILE_VARIABLES = {"config": "HPCDEV_CONFIG", "siteconfig": "HPCDEV_SITE_CONFIG"}


def resolve(host: str, config: Config = None, strongest: Layer | None = None) -> Settings:
    """The settings in force on `host`, given the user's file and the flags or keywords."""
    warnings: list[str] = []
    layers = _file_layers(None, "HPCDEV_SITE_CONFIG", host, warnings)
    layers += _file_layers(config, "HPCDEV_CONFIG", host, warnings)
    layers += [_variables(), strongest or {}]
    given: Layer = {}
    for layer in layers:
        given |= layer
    given.pop("deviceSelection", None)
    if policy := _policy(layers):
        given["deviceSelection"] = policy
    settings = Settings(given, warnings)
    if settings.device_selection == "map" and not settings.device_map:
        raise SettingsError(
            f"{settings.cite('deviceSelection')} needs a deviceMap, such as 3,2,1,0."
        )
    if settings.device_selection == "map":
        strength = {key: number for number, layer in enumerate(layers) for key in layer}
        warnings += [
            f"{settings.cite(key)} does nothing beside {settings.cite('deviceMap')}. "
            "Set deviceMap to none."
            for key in ("deviceOffset", "deviceCount")
            if strength.get(key, 0) > strength["deviceMap"] and settings.values[key]
        ]
    if settings.cores_per_rank and settings.cpu_binding == "keep":
        warnings.append(
            f"{settings.cite('coresPerRank')} does nothing without cpuBinding: nearest."
        )
    return settings


def from_keywords(keywords: Mapping[str, object]) -> Layer:
    layer: Layer = {}
    for name, value in keywords.items():
        setting = BY_FOLD.get(fold(name))
        if setting is None:
            hint = suggest(name, [known.keyword for known in TABLE])
            raise SettingsError(f"unknown keyword {name!r}. {hint}")
        if value is not None:
            if setting.key in layer:
                raise SettingsError(f"{setting.keyword} is given in two spellings. Keep one.")
            layer[setting.key] = parse(setting, value, f"the keyword {name}")
    return layer


def _file_layers(config: object, variable: str, host: str, warnings: list[str]) -> list[Layer]:
    if isinstance(config, Mapping):
        return parameters.from_mapping(config, host, warnings)
    if isinstance(config, str | os.PathLike):
        try:
            path = values.path(config)
        except ValueError as error:
            raise SettingsError(f"cannot read the parameter file: {error}.") from None
        return parameters.from_file(path, host, warnings)
    if config is not None:
        raise SettingsError(
            f"expected the path of a parameter file or a mapping, not {type(config).__name__}. "
            "A communicator goes in comm=."
        )
    if not os.environ.get(variable):
        return []
    try:
        return _file_layers(os.environ[variable], variable, host, warnings)
    except SettingsError as error:
        raise SettingsError(f"{variable}: {error}") from None


def _variables() -> Layer:
    layer: Layer = {}
    for name in sorted(name for name in os.environ if name.startswith(_PREFIX)):
        value, folded = os.environ[name], fold(name.removeprefix(_PREFIX))
        if not value.strip() or name in _FILE_VARIABLES.values():
            continue
        if folded in BY_FOLD:
            layer[BY_FOLD[folded].key] = parse(BY_FOLD[folded], value, name)
            continue
        # Sites use the prefix too (HPCDEV_ROOT in a module file), so only near misses count.
        known = {other: setting.variable for other, setting in BY_FOLD.items()} | _FILE_VARIABLES
        for other, variable in known.items():
            if len(other) > 3 and within(folded, other, 2 if len(other) > 9 else 1):
                raise SettingsError(f"unknown variable {name}. Did you mean {variable}?")
    return layer


def _policy(layers: list[Layer]) -> Given | None:
    """A deviceMap implies `map`, until a stronger source names another policy or empties it."""
    policy = unmapped = None
    for layer in layers:
        mapped, named = layer.get("deviceMap"), layer.get("deviceSelection")
        if named:
            policy = named
        if mapped and mapped.value:
            if not named or named.value is None:
                policy = Given("map", mapped.source)
            elif named.value not in ("map", "cpu"):
                raise SettingsError(
                    f"deviceMap (from {mapped.source}) and deviceSelection {named.value} "
                    f"(from {named.source}) contradict each other. Keep one."
                )
        elif mapped and not named:
            policy = unmapped
        if policy and policy.value != "map":
            unmapped = policy
    return policy
