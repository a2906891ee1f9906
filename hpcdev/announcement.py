"""The last step: the rank logs its target, and why."""

from hpcdev import log, ranges
from hpcdev.assignment import Assignment
from hpcdev.node import architectures, host


def announce(assignment: Assignment) -> None:
    """One line. It is a warning where the rank did not get its wish."""
    acquired, locality = assignment.acquired, assignment.locality
    if acquired is None:
        target, why = f"host target ({host.describe()})", [assignment.seen.host_because or ""]
    else:
        pairs = zip(acquired.row, assignment.own, strict=True)
        target = " and ".join(f"GPU {index} ({gpu.describe()})" for index, gpu in pairs)
        why = [acquired.why]
        why += [f"skipped GPU {i}, which is {reason}" for i, reason in acquired.skipped.items()]
        if (sharers := sum(acquired.row[0] in row for row in acquired.rows.values())) > 1:
            why.append(f"{sharers} ranks on it")
        if assignment.settings.mps:
            why.append(f"under {'its own' if assignment.own_mps else 'the running'} MPS server")
    share = locality.share if locality else None
    if share:
        why.append(f"CPUs {ranges.join(share.cpus)}" + (f": {share.note}" if share.note else ""))
    if locality and locality.nic:
        why.append(f"NIC {locality.nic.name}")
    unhappy = (acquired and acquired.skipped) or (share and share.note)
    log.record("warning" if unhappy else "info", f"{target}: {'; '.join(why)}")
    if assignment.own and log.enabled("debug"):
        known = architectures.KNOWN.get(assignment.own[0].capability or (0, 0))
        log.debug(
            f"limits: {architectures.MAX_THREADS_PER_BLOCK} threads per block; "
            f"{architectures.DEFAULT_SHARED_MEMORY} bytes of shared memory per block, "
            f"{known.shared_memory_per_block_optin if known else 'an unknown amount'} with opt-in"
        )
