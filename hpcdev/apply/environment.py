"""The variables that carry a choice: the mask, and the NIC."""

import os
from typing import TYPE_CHECKING

from hpcdev.node import mask
from hpcdev.node.gpu import Gpu

if TYPE_CHECKING:
    from hpcdev.node.topology import Nic

_PREFIXES = ("APPTAINERENV_", "SINGULARITYENV_")


def to_show(gpus: list[Gpu], own: list[Gpu], visibility: str, local_rank: int) -> list[Gpu]:
    """The GPUs that the program should see, by ordinal."""
    if visibility == "only":
        return own
    usable = [gpu for gpu in gpus if not gpu.problem]
    if visibility == "all":
        return usable
    start = usable.index(own[0])
    rotated = own + [gpu for gpu in usable[start:] + usable[:start] if gpu not in own]
    cut = -(local_rank % len(rotated)) if visibility == "localRank" else 0
    return rotated[cut:] + rotated[:cut]


def mask_variables(shown: list[Gpu], by_uuid: bool = False) -> dict[str, str]:
    """Indices where they are sure to be right, as many programs parse them with atoi."""
    by_uuid = by_uuid or any(gpu.pci_number is None for gpu in shown)
    names = [gpu.uuid if by_uuid else str(gpu.pci_number) for gpu in shown]
    return {mask.VARIABLE: ",".join(names), mask.ORDER_VARIABLE: "PCI_BUS_ID"}


def nic_variables(nic: "Nic") -> dict[str, str]:
    """For UCX, NCCL, libfabric and Cray MPICH."""
    variables = {"MPICH_OFI_NIC_POLICY": "GPU"}
    if nic.fabric == "slingshot":
        variables["FI_CXI_DEVICE_NAME"] = nic.name
    elif nic.fabric == "efa":
        variables["FI_EFA_IFACE"] = nic.name
    else:
        variables["UCX_NET_DEVICES"] = f"{nic.name}:{nic.port}"
        variables["NCCL_IB_HCA"] = f"={nic.name}:{nic.port}"  # without =, mlx5_1 is mlx5_10 too
        variables["FI_VERBS_DEVICE_NAME"] = nic.name
    return variables


def for_containers(variables: dict[str, str]) -> dict[str, str]:
    """Copies that Apptainer and Singularity pass in even under --cleanenv."""
    return {prefix + name: value for prefix in _PREFIXES for name, value in variables.items()}


def set_by_wrapper(name: str) -> bool:
    """Those copies tell."""
    return all(os.environ.get(prefix + name) == os.environ[name] for prefix in _PREFIXES)
