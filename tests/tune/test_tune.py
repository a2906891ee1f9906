"""`hpcdev tune`, with real processes on the simulated driver."""

import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from rig.cluster import HPCDEV, ROOT, RUN, until
from rig.gpus import EXCLUSIVE_H100, H100
from rig.mpi import need

TUNE = [*HPCDEV, "tune", "--metric", r"speed (\S+)"]
SHARE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"

# It reports 100 alone, and 20 among others. Under MPS, as the driver tells it, that is 60, or 70
# with a share of the SMs.
SOLVER = f"""
out=$(program 0 150) || exit; echo "$out"; echo speed 1
case $out,${SHARE},$HPCDEV_WATCH_DIR in
    *'"mps": 1'*,,*) echo speed 60;; *'"mps": 1'*) echo speed 70;;
    *-1-r*) echo speed 100;; *) echo speed 20;;
esac
"""
SOLVE = ["--", "sh", "-c", SOLVER]


@pytest.fixture
def work(cluster):
    """A working directory apart from the simulated node's files."""
    (cluster.path / "work").mkdir()
    return cluster.path / "work"


@pytest.fixture
def tune(cluster, work):
    def start(*arguments, command=TUNE, **options):
        return cluster.start("env", "-C", work, *command, *arguments, **options)

    return start


def one_gpu_in_use(cluster, percent):
    """Returns the text of a shell function, `use PERCENT`, that changes the GPU's utilization."""
    cluster.node([H100])
    cluster.set_live(0, utilization=percent)
    (live,) = cluster.path.glob("node1/*.live")
    return f"use() {{ printf '\\tutilization=%s' $1 >{live}.$$; mv {live}.$$ {live}; }}"


def left_behind(cluster):
    marks = (b"HPCDEV_TUNE_TRIAL=", os.fsencode(f"SIM_DIR={cluster.path}\0"))
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [path] if all(mark in path.read_bytes() for mark in marks) else []
        except OSError:
            continue
    return found


@pytest.mark.slow
def test_it_finds_the_layout_and_its_command_then_runs_in_it(cluster, work, tune):
    found = json.loads(tune("--max-per-device=4", "--json", *SOLVE, "it's {run}").finish(150).out)
    assert {row["layout"]: round(row["ratio"], 1) for row in found["layouts"]} == {
        "1 run": 1,
        "2 runs, MPS": 1.2,
        "4 runs": 0.8,
        "4 runs, MPS": 2.4,
        "4 runs, MPS, 50% of the SMs": 2.8,
    }
    assert found["best"]["trials"] == 2 and found["notes"] == [] and not left_behind(cluster)
    assert len(list(work.glob("tuned.trials/*4-runs-MPS/run-*.out"))) == 4
    assert yaml.safe_load((work / "tuned.yaml").read_text())["hpcdev"] == {
        "runsPerDevice": 4,
        "reserve": True,
        "onBusy": "wait",
        "waitTimeout": "7d",
        "mps": True,
        "env": {SHARE: "50"},
    }
    loop = found["commands"]["loop"].replace("seq 100", "seq 3")
    assert loop.isprintable()  # or the table's escapes would change what is pasted
    assert cluster.run("bash", "-c", loop).out.count("speed 70") == 3
    script = work / "tuned.trials/task.sh"
    assert str(script) in found["commands"]["farm"] and "speed 20" in cluster.run(script, 7).out


def test_one_run_is_a_good_answer_and_no_file_is_overwritten(cluster, work, tune):
    (work / "tuned.yaml").write_text("mine")
    refused = tune("-o", "tuned.yaml", *SOLVE).finish()
    assert refused.status == 2 and "overwrites nothing" in refused.err
    result = tune(
        "--max-per-device=2",
        "--",
        "sh",
        "-c",
        "program 0 150",
        command=[*HPCDEV, "tune"],
        env={"SIM_MPS": "fail"},
    ).finish(90)
    assert result.status == 0 and "2 runs, MPS  failed" in result.out and "<- best" in result.out
    assert " s left" in result.err and "Wrote tuned-2.yaml" in result.out
    assert (work / "tuned.yaml").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "overlaps"),
    [
        ("second sleep 5; sleep 1; echo speed 1", False),
        ("sleep 1; echo speed 1; second sleep 5", True),
        ("second sleep 1; sleep 1; shared sleep 6; echo speed 1", True),
        ("second sleep 1; use 40; sleep 0.8; use 0; sleep 6; echo speed 1", True),
    ],
    ids=["one after the other", "slow to exit", "longer when shared", "mostly on the CPU"],
)
def test_speeds_add_up_only_if_the_runs_work_at_the_same_time(cluster, tune, script, overlaps):
    use = one_gpu_in_use(cluster, 0 if "use" in script else 100)
    functions = f"""
        shared() {{ case $HPCDEV_WATCH_DIR in *-2-runs*) "$@";; esac; }}
        second() {{ [ {{run}} = 0 ] || shared "$@"; }}
        {use}
    """
    # With MPS refused, the search has one layout to compare.
    options = ["--max-per-device=2", "--json", "--", "sh", "-c", functions + script]
    found = json.loads(tune(*options, env={"SIM_MPS": "fail"}).finish(120).out)
    assert found["best"]["ratio"] > 1.5 if overlaps else found["best"]["layout"] == "1 run"
    assert overlaps or "understate the throughput of: 2 runs." in " ".join(found["notes"])


@pytest.mark.slow
def test_a_job_is_tuned_by_its_ranks_on_all_gpus(cluster, work, tune, mpich):
    cluster.node([H100] * 2)
    job = [
        *mpich.command("{ranks}"),
        *RUN,
        "--",
        "sh",
        "-c",
        SOLVER + "echo time $((12 / PMI_SIZE))",
    ]
    options = ["--metric", r"time (\d+)", "--lower-is-better", "--max-per-device=2"]
    result = tune(*options, "--", *job, command=[*HPCDEV, "tune"]).finish(120)
    assert "Best: 2 ranks, with 2.00 times" in result.out and " -n 4 " in result.out
    assert yaml.safe_load((work / "tuned.yaml").read_text()) == {"hpcdev": {"mps": False}}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["sh", "-c", "echo no input; exit 3"], ["status 3", "no input"]),
        (["./absent"], ["cannot run './absent'"]),
        (["echo", "rate 5"], ["matches nothing", "rate 5"]),
        (["echo", "speed fast"], ["no number"]),
        (["sh", "-c", "echo speed 1; date > out.dat"], ["changed out.dat", "r{run}"]),
        (["sh", "-c", "echo speed 1 | tee o{run}; date +%N > log"], ["changed log,"]),
        ([*RUN, "--mps", "--", "echo", "speed 1"], ["mps true (from --mps) overrides the layout"]),
        ([*RUN, f"--env={SHARE}=10", "--", "true"], ["overrides the layout"]),
        (["echo", "speed {ranks}"], ["no rank came through hpcdev"]),
        (["sh", "-c", "echo speed 1; exit {run}"], ["trial 2 failed", "tuned.trials/02-1-run"]),
    ],
)
def test_a_command_that_cannot_be_tuned_is_an_error_with_the_cause(work, tune, command, words):
    result = tune("--max-per-device=4", "--time-limit=10", "--", *command).finish()
    assert result.status in (1, 2) and all(word in result.err for word in words), result.err
    assert not (work / "tuned.yaml").exists()


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--output=results/", "ends in .yaml"),
        ("--output=tuned.par", "ends in .yaml"),  # which would be read in another format
        ("--output=/proc/tuned.yaml", "cannot write beside"),
        ("--output=tuned.yaml", "hides every GPU"),
    ],
)
def test_an_error_before_the_first_trial_leaves_no_file(work, tune, option, words):
    result = tune(option, *SOLVE, env={"CUDA_VISIBLE_DEVICES": ""}).finish()
    assert result.status and words in result.err and not list(work.iterdir())


def test_an_interruption_of_the_first_trial_says_that_there_is_no_result(cluster, work, tune):
    running = tune("--", "program", 0, 100000)
    until(cluster.contexts)
    running.send_signal(signal.SIGINT)
    result = running.finish()
    assert result.status == -signal.SIGINT and "there is no result" in result.err
    assert not left_behind(cluster) and not (work / "tuned.yaml").exists()


@pytest.mark.slow
def test_an_earlier_result_and_logs_in_the_directory_do_not_disturb_it(cluster, work):
    earlier = {"runsPerDevice": 4, "reserve": True, "mps": True, "env": {SHARE: 50, "KEPT": 1}}
    earlier["logDir"] = "logs"
    env = {"HPCDEV_CONFIG": cluster.write("earlier.yaml", yaml.dump({"hpcdev": earlier}))}
    solver = f'sleep 0.5; [ "${SHARE},$KEPT" = ,1 ] && echo speed 1'
    command = shlex.join([*TUNE, "--max-per-device=2", "--", "sh", "-c", solver])
    late_log = 'while read -r line; do sleep 0.2; echo "$line"; done >log'  # as srun or tee may be
    cluster.run("sh", "-c", f"{command} 2>&1 | {late_log}", cwd=work, env=env)
    log = (work / "log").read_text()
    assert "Best: 2 runs," in log and "Copy its other keys into tuned.yaml" in log, log


@pytest.mark.slow
def test_a_hang_or_a_refusal_at_a_higher_count_only_ends_the_search_there(cluster, tune):
    cluster.node([EXCLUSIVE_H100])
    hangs = "[ {run} = 2 ] && exec program 0 1000000; program 0 500 && echo speed 1"
    found = json.loads(tune("--max-per-device=3", "--json", "--", "sh", "-c", hangs).finish().out)
    failures = {row["layout"]: row["failure"] for row in found["layouts"]}
    assert "had not ended" in failures["3 runs, MPS"] and "status 3" in failures["2 runs"]
    assert found["best"]["layout"] == "2 runs, MPS" and not left_behind(cluster)
    assert (cluster.path / "mps-terminated").exists()


def test_in_a_slurm_step_it_prints_a_farm_that_runs_as_it_stands(cluster, slurm, work):
    need(shutil.which("parallel"), "needs GNU parallel")
    solver = "program 0 150 &&\necho speed 1 of {run}"
    command = shlex.join([*TUNE, "--max-per-device=2", "--", "sh", "-c", solver])
    job = ["--gpus-per-node=1", f"--chdir={work}", "--wrap", f"srun {command}"]
    (farm,) = (line for line in slurm.submit(cluster, *job).out.splitlines() if " sbatch " in line)
    shutil.copy(ROOT / "jobscripts/task-farm.sbatch", work)
    cluster.run("bash", "-c", farm.replace("seq 100", "seq 3"), cwd=work)
    until(lambda: len(list(work.glob("farm/*.done"))) == 3, 60)
    assert "speed 1 of 3" in next(work.glob("farm/3.*.out")).read_text()


@pytest.mark.slow
def test_a_jobs_own_flags_must_not_leave_gpus_out(tune, mpich):
    job = [*mpich.command("{ranks}"), *RUN, "--device-count=1", *SOLVE]
    assert "the GPUs had 4, 0, 0, 0 ranks, not 1 each" in tune("--", *job).finish().err


@pytest.mark.slow
def test_it_reserves_its_gpu_and_an_interruption_keeps_the_results(cluster, work, tune):
    cluster.node([H100])
    hangs = 'case $HPCDEV_MPS in True) touch "$SIM_DIR/hung"; exec program 0 100000;; esac;'
    running = tune("--max-per-device=4", "--", "sh", "-c", hangs + SOLVER)
    until((cluster.path / "hung").exists, 60)
    assert "reserved by" in cluster.attempt(*RUN, "true").err
    running.send_signal(signal.SIGINT)
    result = running.finish(60)
    assert result.status == -signal.SIGINT and "the search was interrupted" in result.out
    assert "Only one run on a GPU was tried" in (work / "tuned.yaml").read_text()
    assert not left_behind(cluster) and cluster.run(*RUN, "--reserve", "program").gpus == [0]


@pytest.mark.slow
def test_it_keeps_to_the_time_limit(cluster, tune):
    result = tune("--time-limit=2", "--", "sleep", 100).finish(30)
    assert result.status == 1 and "raise --time-limit" in result.err and not left_behind(cluster)


@pytest.mark.slow
def test_a_trial_that_the_time_limit_cuts_short_has_not_failed(tune):
    hangs = ["sh", "-c", "echo speed 1; [ {run} = 0 ] || sleep 100"]
    found = json.loads(tune("--time-limit=8", "--json", "--", *hangs).finish(40).out)
    assert "1 run: the time was up before it had ended" in found["notes"]
    assert [row["failure"] for row in found["layouts"]] == [None]


@pytest.mark.slow
def test_it_stays_within_the_memory_and_tells_of_another_process(cluster, tune):
    cluster.node([H100])
    cluster.occupy(0)
    running = tune(
        "--max-per-device=8", "--json", "--", "sh", "-c", "sleep 0.5; program 0 800; echo speed 1"
    )
    running.await_log("trial 1")
    cluster.set_live(0, used=45 * 2**30)
    found = json.loads(running.finish(60).out)
    assert [row["per_device"] for row in found["layouts"]] == [1]
    notes = " ".join(found["notes"])
    assert "at most 1 on a GPU" in notes and "another process" in notes


@pytest.mark.slow
@pytest.mark.parametrize("why", ["AMD's GPUs", "Intel's GPUs", "runs that have several GPUs"])
def test_without_mps_it_tunes_the_count_alone(request, cluster, tune, why):
    if "AMD" in why:
        request.getfixturevalue("amd")("mi250x")
    elif "Intel" in why:
        request.getfixturevalue("intel_node")
    else:
        cluster.env["HPCDEV_DEVICES_PER_RANK"] = 2
    found = json.loads(tune("--max-per-device=2", "--json", "--", "echo", "speed 1").finish(90).out)
    assert [row["layout"] for row in found["layouts"]] == ["1 run", "2 runs"]
    assert found["notes"][0].startswith(why) and "only the count was tuned" in found["notes"][0]
    assert cluster.run("bash", "-c", found["commands"]["loop"].replace("seq 100", "seq 2")).out


@pytest.mark.slow
def test_it_says_when_the_cores_have_limited_the_count(cluster, tune):
    cluster.node([H100])
    one_core = ["taskset", "-c", min(os.sched_getaffinity(0)), *TUNE]
    out = tune("--", "echo", "speed 1", command=one_core).finish().out
    assert "Only one run on a GPU was tried" in out and "a GPU has 1 core here" in out


@pytest.mark.slow
def test_it_says_when_start_up_was_most_of_a_run(cluster, tune):
    script = f"{one_gpu_in_use(cluster, 0)}; sleep 3; use 90; sleep 0.8; use 0; echo speed 1"
    assert "start-up took" in tune("--max-per-device=1", "--", "sh", "-c", script).finish().out
