"""Give each rank of an MPI job the right GPU.

The names below, `hpcdev.auto` and `hpcdev.occupancy` are the public interface. They load on
first use, so that importing the package costs a rank nothing and changes nothing.
"""

from hpcdev.errors import BusyError, HpcdevError, NoDeviceError, SettingsError

__version__ = "1.0.0"

__all__ = [
    "Binding",
    "BusyError",
    "Device",
    "HpcdevError",
    "NoDeviceError",
    "SettingsError",
    "bind",
    "check",
    "devices",
    "get_logger",
    "host_compile_target",
    "locked_clocks",
    "occupancy",
]

TYPE_CHECKING = False  # importing it from `typing` would cost more than the rest of this file
if TYPE_CHECKING:
    from hpcdev import occupancy
    from hpcdev.apply.clocks import locked_clocks
    from hpcdev.binding import Binding, bind
    from hpcdev.checks.job import check
    from hpcdev.logger import get_logger
    from hpcdev.node.device import Device
    from hpcdev.node.facts import devices
    from hpcdev.node.host import host_compile_target

_MODULE_OF = {
    "Binding": "binding",
    "Device": "node.device",
    "bind": "binding",
    "check": "checks.job",
    "devices": "node.facts",
    "get_logger": "logger",
    "host_compile_target": "node.host",
    "locked_clocks": "apply.clocks",
}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "occupancy":
        return import_module("hpcdev.occupancy")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'hpcdev' has no attribute {name!r}")
    return getattr(import_module(f"hpcdev.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
