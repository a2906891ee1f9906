"""What the scheduler has already decided about GPUs."""

from hpcdev.job.launchers import Environment, Job


def _count(env: Environment, name: str) -> int | None:
    """Also reads a typed count such as `a100:1`."""
    text = env.get(name, "").rpartition(":")[2]
    return int(text) if text.isascii() and text.isdigit() and len(text) < 9 else None


def assigned_by(env: Environment, job: Job, visible: int) -> str | None:
    """Who gave this task GPUs of its own, if anyone. No variable says so outright."""
    if job.launcher in ("flux", "jsrun") and visible == 1:
        return job.launcher
    if not job.srun_task:
        return None
    listed = len(env["SLURM_STEP_GPUS"].split(",")) if env.get("SLURM_STEP_GPUS") else None
    if visible == listed and visible < (_count(env, "SLURM_GPUS_ON_NODE") or 0):
        return "SLURM"
    return "SLURM" if visible == 1 and env.get("SLURM_GPUS_PER_TASK") else None


def tasks_per_gpu(env: Environment, job: Job, visible: int) -> int:
    """How many of srun's tasks must be sharing each GPU, were each to keep all that it sees."""
    on_node = _count(env, "SLURM_GPUS_ON_NODE")
    if not (job.srun_task and on_node and job.local_size):
        return 1
    return -(-job.local_size * visible // on_node)


def doubts(env: Environment, job: Job, visible: int) -> list[str]:
    on_node = _count(env, "SLURM_GPUS_ON_NODE")
    if on_node is not None and visible > on_node:
        return [
            f"{visible} GPUs are visible but SLURM_GPUS_ON_NODE is {on_node}, so some may belong "
            "to other jobs. Ask with --gpus-per-node, without --gpu-bind=none: Hydra also copies "
            "the first node's CUDA_VISIBLE_DEVICES to every node."
        ]
    if env.get("SLURM_GPUS_PER_TASK") and not job.srun_task and (job.local_size or 0) > visible:
        return [
            f"{job.local_size} ranks see {visible} GPU between them: --gpus-per-task counted the "
            "launcher's daemon as the only task. Ask with --gpus-per-node."
        ]
    return []
