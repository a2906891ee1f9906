"""What a scheduler tells about the whole job: its GPUs, why it ended, and how to avoid hosts."""

import shlex
import subprocess
import threading

import pytest

from hpcdev.job import schedulers

from rig.cluster import PYTHON, hydra

GRANT = [
    PYTHON,
    "-c",
    "import os; from hpcdev.job import schedulers as s; "
    "print(s.find(os.environ).granted_gpus(os.environ))",
]


def granted(env):
    return schedulers.find(env).granted_gpus(env)


@pytest.fixture
def replay(tmp_path):
    """Make a command that has one answer for each command line. It gives the PATH to find it."""

    def make(program, answers):
        cases = "".join(
            f"{shlex.quote(words)}) printf '%s\\n' {shlex.quote(text)};;\n"
            for words, text in answers.items()
        )
        (tmp_path / program).write_text(f'#!/bin/sh\ncase "$*" in\n{cases}*) exit 1;;\nesac\n')
        (tmp_path / program).chmod(0o755)
        return {"PATH": str(tmp_path)}

    return make


class TestUnderRealSlurm:
    @pytest.mark.parametrize(
        ("job", "step", "gpus"),
        [
            ("-N2 --gres=gpu:4", "-N1 -n1", "8"),
            ("-N2 --gpus-per-node=4", "-N1 -n1 --gpus-per-node=1 -w node2", "8"),
            ("-N2 --gpus=8", "-N1 -n1 --gpus=1", "8"),
            ("-N2 --gpus=5", "-N1 -n1 --gpus=1", "5"),
            ("-N2 --gres=gpu:1 --exclusive", "-N1 -n1", "8"),
            ("-N1", "-n1", "None"),
        ],
    )
    def test_the_grant_is_the_jobs_and_not_the_steps(self, cluster, slurm, job, step, gpus):
        result = cluster.run("salloc", *job.split(), "srun", *step.split(), *GRANT)
        assert result.out.split() == [gpus]

    @pytest.mark.parametrize(("nodes", "gpus"), [(1, "3"), (2, "6")])
    def test_the_grant_of_a_batch_job(self, cluster, slurm, nodes, gpus):
        script = f"{shlex.join(GRANT)}; srun -N1 -n1 --gres=gpu:1 {shlex.join(GRANT)}"
        result = slurm.submit(cluster, f"-N{nodes}", "--gres=gpu:3", f"--wrap={script}")
        assert result.out.split() == [gpus, gpus]

    def test_slurm_reads_the_exclusion(self, cluster, slurm):
        exclusion = schedulers.named("slurm").exclusion
        hosts = ["n3.example.org", "n7", "n8", "n09", "r1n2a", "r1n3a", "login"]
        listing = shlex.split(exclusion(hosts))[1].removeprefix("--exclude=")
        expanded = cluster.run("scontrol", "show", "hostnames", listing).out.split()
        assert sorted(expanded) == ["login", "n09", "n3", "n7", "n8", "r1n2a", "r1n3a"]
        flag = shlex.split(exclusion(["node1"]))[1]
        assert cluster.run("srun", flag, "printenv", "SLURMD_NODENAME").out == "node2\n"


SLURM_JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"}


def slurm_shows(replay, text):
    return SLURM_JOB | replay("scontrol", {"--details show job 7": text})


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        ("JobId=7 JobName=a\n   JOB_GRES=gpu:a100:6,gpu:1g.5gb:2,mps:100,gpumem:40", 8),
        ("JobId=7 JobName=a\n   JOB_GRES=shard:2", None),
        ("JobId=7 JobName=JOB_GRES=gpu:9\n   JOB_GRES=gpu:2", 2),
        ("JobId=8 ArrayJobId=7 \n   JOB_GRES=gpu:4\n\nJobId=7 ArrayJobId=7 \n   JOB_GRES=gpu:2", 2),
        ("JobId=7 HetJobId=7 \n   JOB_GRES=(null)\n\nJobId=8 HetJobId=7 \n   JOB_GRES=gpu:4", None),
        ("", None),
    ],
    ids=["types", "shards", "an odd name", "an array", "a heterogeneous job", "no answer"],
)
def test_slurms_other_answers(replay, text, gpus):
    assert granted(slurm_shows(replay, text)) == gpus


@pytest.mark.parametrize("cyclic", [False, True])
def test_few_of_4096_nodes_ask(replay, cyclic):
    env = slurm_shows(replay, "JobId=7 JobName=a\n   JOB_GRES=gpu:16384")

    def asks(node, local_rank):
        rank = node + 4096 * local_rank if cyclic else 4 * node + local_rank
        numbers = hydra(local_rank, 4) | {"PMI_RANK": rank, "PMI_SIZE": 16384}
        return granted(env | {name: str(number) for name, number in numbers.items()}) == 16384

    asking = [node for node in range(4096) if asks(node, local_rank=node % 4)]
    assert asking[0] == 0 and len(asking) <= 64


@pytest.mark.parametrize(
    ("env", "gpus"),
    [
        ({}, None),
        (SLURM_JOB | {"SLURM_GPUS": "8", "PATH": "/nowhere"}, None),
        ({"PBS_JOBID": "1"}, None),
        ({"SGE_TASK_ID": "1", "SGE_HGR_gpu": "gpu0 gpu2", "NHOSTS": "1"}, 2),
        ({"SGE_TASK_ID": "1", "SGE_HGR_gpu": "gpu0 gpu2", "NHOSTS": "2"}, None),
        ({"LSB_JOBID": "1"}, None),
    ],
)
def test_a_grant_is_known_or_none(env, gpus):
    assert granted(env) == gpus


def test_torques_file_of_gpus(tmp_path):
    (tmp_path / "gpus").write_text("a-gpu1\na-gpu0\nb-gpu0\n")
    assert granted({"PBS_JOBID": "1", "PBS_GPUFILE": str(tmp_path / "gpus")}) == 3


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("slurm", ["sbatch", "--exclude=node[3,7]"]),
        ("flux", ["--requires=-host:node[3,7]"]),
        ("lsf", ["bsub", "-R", "select[hname!='node3' && hname!='node7']"]),
        ("gridengine", ["qsub", "-l", "h=!(node3|node7)"]),
        ("pbs", []),
        (None, []),
    ],
)
def test_an_exclusion_reaches_the_scheduler_as_it_is(tmp_path, name, words):
    odd = ["a b", "$(touch x)", "a'b", 'a"b', "a,b", "a\n", "-a", "", "\x1b[2J", "\udcff"]
    scheduler = schedulers.named(name)
    text = scheduler.exclusion(["node3", *odd, "node7", "node3"])
    script = f"shopt -s failglob; for word in {text}; do printf '%s\\n' \"$word\"; done"
    shown = subprocess.check_output(["bash", "-c", script], cwd=tmp_path, text=True)
    assert shown.splitlines() == words
    assert scheduler.exclusion(odd) == ""


# As Flux 0.88 answered, for a `flux run -g1` inside a `flux batch -N2 -n2 -g2`.
IN_BATCH = {"FLUX_ENCLOSING_ID": "ƒ3z6o9QB", "FLUX_JOB_ID": "ƒZ8ZSET"}
BATCH_R = (
    '{"version": 1, "execution": {"R_lite": [{"rank": "0-1", "children": {"core": "0", '
    '"gpu": "0-1"}}], "starttime": 1798518779.7714071, "expiration": 0.0, "nslots": 2, '
    '"nodelist": ["node[1-2]"]}}'
)
RUN_R = (
    '{"version": 1, "execution": {"R_lite": [{"rank": "0", "children": {"core": "0", '
    '"gpu": "0"}}], "starttime": 1798518781.6270411, "expiration": 0.0, "nslots": 1, '
    '"nodelist": ["node1"]}}'
)
STARTED = '{"timestamp":1798518484.6101241,"name":"start"}\n'
CANCELLED = STARTED + (
    '{"timestamp":1798518488.5122404,"name":"exception","context":{"type":"cancel",'
    '"severity":0,"note":"","userid":0}}'
)
EXPIRED = STARTED + (
    '{"timestamp":1798518488.5845504,"name":"exception","context":{"type":"timeout",'
    '"severity":0,"userid":0,"note":"resource allocation expired"}}'
)


def test_fluxs_grant_is_that_of_the_batch_job(replay):
    path = replay("flux", {"--parent job info ƒ3z6o9QB R": BATCH_R, "job info ƒZ8ZSET R": RUN_R})
    assert granted(IN_BATCH | path) == 4
    assert granted({"FLUX_JOB_ID": "ƒZ8ZSET"} | path) == 1
    assert granted(IN_BATCH | path | {"FLUX_ENCLOSING_ID": "ƒ1"}) is None


@pytest.mark.parametrize(
    ("batch", "run", "reason"),
    [
        (STARTED, STARTED, None),
        (CANCELLED, STARTED, "it was cancelled"),
        (STARTED, EXPIRED, "it reached its time limit"),
        (EXPIRED, CANCELLED, "it reached its time limit"),
        (STARTED, CANCELLED.replace('"severity":0', '"severity":3'), None),
        (STARTED, CANCELLED.replace("cancel", "exec"), "Flux ended it: exec"),
        ('no JSON\n[]\n{"name":"exception"}', CANCELLED, "it was cancelled"),
    ],
    ids=["ended", "batch cancelled", "run expired", "batch expired", "not fatal", "other", "junk"],
)
def test_why_flux_ended_a_job(replay, batch, run, reason):
    ask = "job eventlog --format=json"
    path = replay("flux", {f"--parent {ask} ƒ3z6o9QB": batch, f"{ask} ƒZ8ZSET": run})
    assert schedulers.named("flux").end_reason(IN_BATCH | path) == reason


@pytest.mark.parametrize(
    ("expiry", "reason"), [("0.0", None), ("1e9", "it reached its time limit"), ("1e12", None)]
)
def test_a_time_limit_that_fluxs_log_does_not_have_yet(replay, expiry, reason):
    resources = RUN_R.replace('"expiration": 0.0', f'"expiration": {expiry}')
    answers = {"job eventlog --format=json ƒZ8ZSET": STARTED, "job info ƒZ8ZSET R": resources}
    assert schedulers.named("flux").end_reason(IN_BATCH | replay("flux", answers)) == reason


def test_a_cancel_that_reaches_fluxs_log_after_the_tasks_have_died(cluster):
    log = cluster.write("log", STARTED)
    cluster.write("flux", f"#!/bin/sh\nexec /bin/cat {log}").chmod(0o755)
    commit = threading.Timer(0.02, log.write_text, [CANCELLED])
    commit.start()
    env = {"FLUX_JOB_ID": "ƒZ8ZSET", "PATH": str(cluster.path)}
    assert schedulers.named("flux").end_reason(env) == "it was cancelled"


def test_a_flux_that_is_missing_or_stuck_gives_no_reason(cluster):
    env = {"FLUX_JOB_ID": "ƒZ8ZSET", "PATH": str(cluster.path)}
    assert schedulers.named("flux").end_reason(env) is None
    cluster.write("flux", "#!/bin/sh\nexec /bin/sleep 600").chmod(0o755)
    assert schedulers.named("flux").end_reason(env) is None
