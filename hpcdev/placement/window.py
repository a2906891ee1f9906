"""The window: the indices that the settings let ranks take."""

from fnmatch import fnmatchcase

from hpcdev import ranges
from hpcdev.errors import SettingsError
from hpcdev.node.gpu import Gpu, bus_id, listing
from hpcdev.settings.table import Settings


def excluded(settings: Settings, gpus: list[Gpu], by_index: bool = True) -> set[int]:
    found = set()
    for entry in settings.device_exclude or ():
        if isinstance(entry, str):
            found |= {index for index, gpu in enumerate(gpus) if _names(entry, gpu)}
        elif by_index:
            found.add(entry)
    return found


def _names(entry: str, gpu: Gpu) -> bool:
    entry = entry.lower()
    if entry.startswith(("gpu-", "mig-")):
        return fnmatchcase(gpu.uuid.lower(), entry + "*")
    if bus_id(entry):
        return bus_id(entry) == gpu.bus_id
    return gpu.key == entry or fnmatchcase((gpu.name or "").lower(), f"*{entry}*")


def window(settings: Settings, gpus: list[Gpu]) -> list[int]:
    """It can overhang: whether that is an error depends on where the ranks land."""
    out = excluded(settings, gpus)
    if settings.device_selection == "map":
        mapped = list(dict.fromkeys(settings.device_map or ()))
        if clash := out.intersection(mapped):
            raise SettingsError(
                f"{settings.cite('deviceMap')} names GPU {ranges.join(sorted(clash))}, which "
                f"{settings.cite('deviceExclude')} takes out. Change one of them."
            )
        return mapped
    first = settings.device_offset
    count = settings.device_count or max(len(gpus) - first, 1)
    indices = [index for index in range(first, first + count) if index not in out]
    if not indices:
        raise nothing_left(settings, gpus)
    return indices


def nothing_left(settings: Settings, gpus: list[Gpu]) -> SettingsError:
    return SettingsError(
        f"{settings.cite('deviceExclude')} leaves no GPU to take, of {listing(gpus)}. "
        "Exclude fewer, or widen the window."
    )


def cite(settings: Settings) -> str:
    """The settings that make the window, with their sources."""
    if settings.device_selection == "map":
        return settings.cite("deviceMap")
    keys = [key for key in ("deviceOffset", "deviceCount") if key in settings.given]
    return " with ".join(settings.cite(key) for key in keys or ["deviceCount"])
