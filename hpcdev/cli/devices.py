"""`hpcdev devices`."""

import dataclasses
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hpcdev import locks
from hpcdev.apply import holds
from hpcdev.cli import output
from hpcdev.cli.options import Parser
from hpcdev.errors import NoDeviceError
from hpcdev.job import launchers
from hpcdev.node import description, facts, mask, survey, sysfs
from hpcdev.node.device import Device
from hpcdev.node.gpu import Gpu
from hpcdev.node.topology import Topology
from hpcdev.settings.resolve import resolve
from hpcdev.settings.table import BY_FOLD


def main(arguments: list[str]) -> int:
    parser = Parser("devices")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--long", action="store_true", help="print every fact of each GPU")
    form.add_argument("--describe", action="store_true", help="print this node as YAML, for `plan`")
    parser.add_settings([BY_FOLD["lockdir"]])
    options = parser.parse(arguments)
    settings = resolve(launchers.host_name(), options.config, parser.flags(options))
    if options.describe:
        print(description.dump(_this_node()), end="")
        return 0
    devices = facts.devices()
    holders = _holders(settings.lock_dir)
    held = [holders.get(Gpu(device.uuid or "").key, []) for device in devices]
    if options.json:
        rows = [dataclasses.asdict(d) | {"holders": h} for d, h in zip(devices, held, strict=True)]
        output.print_json({"devices": rows})
        return 0
    if options.long:
        _print_long(devices)
    else:
        _print_short(devices)
    for device, its_holders in zip(devices, held, strict=True):
        for holder in its_holders:
            output.print_text(f"GPU {device.index}: {_sentence(holder)}")
    return 0


def _this_node() -> Topology:
    try:
        gpus = survey.without_cuda()
    except NoDeviceError as error:
        print(f"# No GPUs: {str(error).splitlines()[0]}")
        gpus = []
    if gpus and mask.current() is not None:
        print(f"# Only the GPUs that {mask.VARIABLE} shows, in its order.")
    node = sysfs.read([gpu.bus_id for gpu in gpus])
    named = (slot._replace(name=gpu.name) for slot, gpu in zip(node.gpus, gpus, strict=True))
    return node._replace(gpus=tuple(named), source=f"sysfs and NVML on {node.name}")


def _gib(size: int | None) -> str | None:
    return None if size is None else f"{size / 2**30:.1f}"


def _print_short(devices: list[Device]) -> None:
    output.print_table(
        ["GPU", "name", "UUID", "bus id", "cc", "SMs", "GiB", "free", "mode", "state"],
        [
            [
                d.index,
                d.name,
                d.uuid,
                d.pci_bus_id,
                d.compute_capability and "{}.{}".format(*d.compute_capability),
                d.sm_count,
                _gib(d.total_memory),
                _gib(d.free_memory),
                d.compute_mode,
                d.problem or "ok",
            ]
            for d in devices
        ],
    )
    for device in devices:
        if device.compute_capability and device.cores_per_sm is None:
            output.print_text(f"GPU {device.index}: unknown capability, so unknown cores per SM")


def _print_long(devices: list[Device]) -> None:
    for device in devices:
        fields: dict[str, object] = dataclasses.asdict(device)
        del fields["index"]
        fields["problem"] = device.problem or "none"
        if device.compute_capability:
            targets = (device.compile_target(), device.compile_target(specific=True))
            fields["compile target"] = ", ".join(dict.fromkeys(targets))
        rows = [(k.replace("_", " "), "unknown" if v is None else v) for k, v in fields.items()]
        output.print_table([f"GPU {device.index}", ""], rows)


def _holders(lock_dir: str | None) -> dict[str, list[dict[str, Any]]]:
    try:
        directory = locks.open_directory(lock_dir, create=False)
    except OSError:
        return {}
    live = sorted(holds.scan(directory), key=lambda hold: hold.since)
    directory.close()
    keepers = _processes_with(os.path.realpath(directory.path)) if live else {}
    found: dict[str, list[dict[str, Any]]] = {}
    for hold in live:
        # Another user's descriptors cannot be read, but whether the first holder lives can.
        pids = keepers.get(hold.name) or [hold.pid] * os.path.exists(f"/proc/{hold.pid}")
        found.setdefault(hold.key, []).append(
            {
                "user": hold.user,
                "job": hold.job or hold.launch,
                "local_rank": hold.local_rank,
                "pid": hold.pid if hold.pid in pids else min(pids, default=None),
                "command": hold.command,
                "reserved": hold.reserved,
                "since": _clock_time(hold.since),
                "outlived_pid": None if hold.pid in pids else hold.pid,
            }
        )
    return found


def _clock_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(min(max(seconds, 0), 2**33)))


def _processes_with(directory: str) -> dict[str, list[int]]:
    """For each file of the directory, the processes that have it open."""

    def attempt(read: Callable[[str], Any], path: str) -> Any:
        with suppress(OSError):  # it has ended, or is another user's
            return read(path)
        return ""

    found: dict[str, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        for fd in attempt(os.listdir, f"/proc/{pid}/fd"):
            parent, name = os.path.split(attempt(os.readlink, f"/proc/{pid}/fd/{fd}"))
            if parent == directory:
                found.setdefault(name, []).append(int(pid))
    return found


def _sentence(holder: dict[str, Any]) -> str:
    process = f"process {holder['pid']} ({holder['command']})"
    if holder["outlived_pid"]:
        child = f"process {holder['pid']}, a child" if holder["pid"] else "a child"
        process = f"{child} that outlived process {holder['outlived_pid']} ({holder['command']})"
    verb = "reserved" if holder["reserved"] else "in use"
    return f"{verb} by {holder['user']}, job {holder['job']}, {process}, since {holder['since']}"
