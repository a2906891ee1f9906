"""Each finding, and the healthy jobs that come closest to it."""

import time

import pytest
from written_records import START, process

from hpcdev.report.kinds import KINDS

from rig.cluster import ROOT

UNKNOWN = dict.fromkeys(["use", "sms", "mib", "watts", "celsius", "slowdowns", "capped", "ecc"])
OWN = [process(0, 0), process(1, 1)]


@pytest.fixture
def found(report):
    return lambda: [(f["kind"], f["ranks"]) for f in report()["findings"]]


def stranger(whose, pid=4242):
    return process(0, None, whose=whose, pid=pid, name="miner")


HEALTHY = {
    "steady": lambda r: r.run(50).end(),
    "a start of a third": lambda r: r.run(1, use=3).run(19, use=0).run(40).end(),
    "a blip before the start": lambda r: r.run(1, use=8).run(19, use=0).run(40).end(),
    "small kernels that log": lambda r: r.run(9).run(40, use=100, sms=1, written=80).run(40).end(),
    "a pause of nine samples": lambda r: r.run(3).run(9, use=0).run(3).end(),
    "a pause of a fifth": lambda r: r.run(40).run(20, use=0).run(40).end(),
    "many close samples at the end": lambda r: r.run(2).run(12, step=0.1, use=0).end(),
    "killed at work": lambda r: r.run(50).signal(),
    "at its power cap": lambda r: r.run(50, capped=True).end(),
    "throttled once": lambda r: r.run(1, slowdowns=["thermal slowdown"]).run(9).end(),
    "old ECC errors": lambda r: r.run(20, ecc=3).end(),
    "a little uneven": lambda r: r.run(50, use=(95, 75)).end(),
    "waiting beside a full GPU": lambda r: r.run(50, use=98, waiting=60).end(),
    "waiting for a moment": lambda r: r.run(9, use=30, waiting=60).end(),
    "90% of the memory": lambda r: r.run(5, mib=72 * 1024).end(),
    "a helper of the job": lambda r: r.run(5, processes=[*OWN, stranger("job")]).end(),
    "matched late": lambda r: r.run(1, processes=[stranger("unknown", 1000)]).run(5).end(),
    "spared by hangTimeout, and then at work": lambda r: (
        r.run(9).write({"type": "hang", "t": 9, "seconds": 5, "ended": False}).run(40).run(1, use=0)
    ),
    "no sample yet": lambda r: r,
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_job_has_no_finding(record, found, case):
    HEALTHY[case](record())
    assert found() == []


@pytest.mark.parametrize(
    "write",
    [
        lambda r: r.run(50, processes=[], waiting=None, **UNKNOWN).end(),
        lambda r: r.run(50, waiting=80, **UNKNOWN).end(),
        lambda r: r.run(10).run(50, **UNKNOWN),
    ],
)
def test_a_gpu_without_readings_is_unmeasured_and_nothing_else(record, report, found, write):
    write(record())
    assert found() == [("unmeasured", [0, 1])]
    assert report()["account"]["unknown"] == pytest.approx(100 / 3600)


def test_working_on_another_gpu_is_an_error_and_its_effects_are_not_piled_on(record, report):
    record().run(30, use=(99, 0), processes=[process(0, 0), process(0, 1)]).end()
    (finding,) = report()["findings"]
    assert (finding["level"], finding["kind"], finding["ranks"]) == ("error", "wrong-gpu", [1])
    assert finding["message"] == "was given GPU 1, but worked on GPU 0"


@pytest.mark.parametrize(
    ("worked", "kind"), [(0, "stray-context"), (1, "stray-context"), (2, "wrong-gpu")]
)
def test_a_second_context_is_wrong_once_it_works_twice(record, found, worked, kind):
    job = record().run(9, processes=[*OWN, process(0, 1, worked=False)])
    job.run(worked, processes=[*OWN, process(0, 1)]).end()
    assert found() == [(kind, [1])]


def test_a_rank_that_is_never_on_its_own_gpu_is_wrong_at_once(record, found):
    record().run(1, processes=[process(0, 0), process(0, 1, worked=False)]).end()
    assert found() == [("wrong-gpu", [1])]


@pytest.mark.parametrize(
    ("others", "kind"),
    [([], "wrong-gpu"), ([process(1, None, whose="job", pid=5)], "stray-context")],
)
def test_utilization_tells_who_worked_only_for_a_rank_that_is_alone(record, found, others, kind):
    both = [process(0, 0, worked=None), process(1, 0, worked=None)]
    record(ranks=[[0]]).run(5, processes=both + others).end()
    assert found() == [(kind, [0])]


def test_a_host_rank_has_no_gpu_to_work_on(record, found):
    record(gpus=1, ranks=[[0], []]).run(5, processes=[process(0, 0), process(0, 1)]).end()
    assert found() == [("wrong-gpu", [1])]


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize(("processes", "use"), [(OWN, 4), (OWN[:1], 0), (OWN[:1], None)])
def test_one_sample_shows_an_unused_gpu(record, found, processes, use, step):
    record().run(1, step=step, use=(90, use), processes=processes).end()
    assert found() == [("gpu-unused", [1])] + [("unmeasured", [1])] * (use is None)


@pytest.mark.parametrize(("seconds", "kinds"), [(5, []), (90, ["gpu-unused"])])
def test_a_running_job_has_a_minute_to_use_its_gpus(record, found, seconds, kinds):
    record(time=time.time() - seconds).run(seconds, use=0)
    assert list(dict(found())) == kinds


def test_unmatched_pids_accuse_no_one(record, found):
    record().run(20, processes=[stranger("unknown")]).end()
    assert found() == [("pids-unmatched", [0])]


STALLS = {
    "in the middle": (lambda r: r.run(10).run(12, use=0).run(10).end(), "idle-stretch"),
    "ten minutes of a long job": (
        lambda r: r.run(90, step=60).run(10, step=60, use=0).run(1).end(),
        "idle-stretch",
    ),
    "a third, before a normal end": (lambda r: r.run(24).run(12, use=0).end(), "idle-stretch"),
    "a half, before a normal end": (lambda r: r.run(10).run(12, use=0).end(), "hang"),
    "writing its results": (
        lambda r: r.run(10).run(30, use=0, written=10**8).end(),
        "idle-stretch",
    ),
    "a watchdog's last words": (
        lambda r: r.run(10).run(30, use=0).run(1, use=0, written=900).end(),
        "hang",
    ),
    "killed in one of its pauses": (
        lambda r: r.run(5).run(15, use=0).run(5).run(15, use=0).signal(),
        "idle-stretch",
    ),
    "half an hour of a day": (lambda r: r.run(1400, step=60).run(31, step=60, use=0).end(), "hang"),
    "ten minutes of a day, spinning": (
        lambda r: r.run(1400, step=60).run(10, step=60, use=100, sms=1).end(),
        "hang",
    ),
    "spinning for a peer that comes": (
        lambda r: r.run(10).run(30, use=100, sms=1).run(10).end(),
        "idle-stretch",
    ),
    "a checkpoint": (lambda r: r.run(10).signal("SIGUSR1").run(12, use=0).end(), "idle-stretch"),
    "until it is killed": (lambda r: r.run(10).run(12, use=0), "hang"),
    "until a signal": (lambda r: r.run(10).run(12, use=0).signal().run(1, use=0).end(), "hang"),
    "in a collective": (lambda r: r.run(10).run(200, use=100, sms=1), "hang"),
    "with a blip as its context goes": (
        lambda r: r.run(10).run(30, use=0).leave(0).leave(1).run(1, use=3),
        "hang",
    ),
    "with one rank killed before the other": (
        lambda r: r.run(10).run(30, use=100, sms=1).leave(0).run(1, use=(40, 100), sms=1).end(),
        "hang",
    ),
    "with a checkpoint once hangTimeout ends it": (
        lambda r: (
            r.run(10)
            .run(2, use=0)
            .write({"type": "hang", "t": 12, "seconds": 2, "ended": True})
            .run(3)
        ),
        "hang",
    ),
    "in a collective until a signal": (
        lambda r: r.run(10).run(30, use=100, sms=1).signal().run(5, use=0).end(),
        "hang",
    ),
}


@pytest.mark.parametrize("case", STALLS)
def test_stalls(record, found, case):
    write, kind = STALLS[case]
    write(record())
    assert found() == [(kind, [0, 1])]


def test_one_of_two_gpus_stalling_makes_no_straggler(record, found):
    record().run(10).run(30, use=(90, 0)).run(10).end()
    assert found() == [("idle-stretch", [1])]


@pytest.mark.parametrize("readings", [{"use": (40, 98)}, {"use": 100, "sms": (30, 90)}])
def test_a_straggler_is_found_across_hosts(record, found, readings):
    usual = {name: v[0] if type(v) is tuple else v for name, v in readings.items()}
    record(size=4).run(20, **usual).end()
    record(size=4, host="node2", first_rank=2).run(20, **readings).end()
    assert found() == [("straggler", [3])]


def test_other_launches_are_no_peers(record, found):
    record(gpus=4).run(20, use=55, sms=70).end()
    record(gpus=1, host="node2", step="1").run(20, use=98).end()
    assert found() == []


@pytest.mark.parametrize(("mps", "remedy"), [(False, "mps: true"), (True, "on already")])
def test_one_block_kernels(record, report, mps, remedy):
    record(mps=mps).run(20, use=98, sms=0.7)
    (finding,) = report()["findings"]
    assert finding["kind"] == "few-sms" and "0.7%" in finding["message"]
    assert remedy in finding["remedy"] and "`hpcdev tune`" in finding["remedy"]


@pytest.mark.parametrize(
    ("readings", "kind", "words"),
    [
        ({"mib": (100, 79 * 1024)}, "memory-nearly-full", "79.0 of 80.0 GiB"),
        ({"slowdowns": ([], ["power brake"])}, "throttling", "for 10 s, and reached 60 C: power"),
        ({"ecc": (0, 2)}, "ecc-errors", "2 new uncorrected ECC errors from 2023-11-14 22:13:31"),
        (
            {"events": [[1, 10.5, "Xid 79", "fallen off the bus", False]]},
            "gpu-event",
            "Xid 79 at 2023-11-14 22:13:30 (10 s into the job): the GPU has fallen off the bus",
        ),
    ],
)
def test_a_gpu_in_trouble(record, report, readings, kind, words):
    record().run(10).run(10, **readings).end()
    (finding,) = report()["findings"]
    assert (finding["kind"], finding["ranks"]) == (kind, [1]) and words in finding["message"]


def test_an_event_that_the_program_caused_does_not_blame_the_node(record, report):
    record().run(1, events=[[0, 1, "Xid 31", "a page fault", True]]).end()
    assert "The program" in report()["findings"][0]["remedy"]


@pytest.mark.parametrize(
    ("xid", "ok", "remedy"),
    [
        *((xid, False, "The program") for xid in (32, 69, 137)),
        *((xid, True, "Nothing failed") for xid in (63, 92, 121)),
        (94, False, "Run the job again"),
    ],
)
def test_an_xid_is_judged_by_nvidias_catalogue(record, report, xid, ok, remedy):
    record().run(1, events=[[0, 1, f"Xid {xid}", "", False]]).end()
    (finding,) = report()["findings"]
    assert report()["ok"] is ok and remedy in finding["remedy"] and "drain" not in finding["remedy"]


def test_the_remedy_lists_the_faulty_nodes_for_the_scheduler(record, report):
    for rank, node in enumerate((3, 5, 7)):
        job = record(gpus=1, host=f"node{node}", size=3, first_rank=rank, scheduler="slurm")
        job.run(1, events=[[0, node / 10, "Xid 79", "", False]] if node != 5 else []).end()
    assert [
        "--exclude=node[3,7]" in f["remedy"].replace("'", "") for f in report()["findings"]
    ] == [True] * 2


@pytest.mark.parametrize(
    "readings",
    [{"sms": 38}, {"sms": None, "watts": (350, 352, 340, 349)}, {"sms": (45, 45, 37, 45)}],
)
def test_the_rank_that_three_others_spin_for_holds_them_up(record, found, readings):
    record(gpus=4).run(30, use=(97, 97, 44, 97), **readings).end()
    assert found() == [("holds-up", [2])]


@pytest.mark.parametrize("sms", [{}, {"sms": None}])
def test_a_gpu_with_less_to_do_holds_no_one_up(record, found, sms):
    record(gpus=4).run(30, use=(97, 97, 44, 97), **sms).end()
    assert found() == [("low-use", [2])]


@pytest.mark.parametrize("sms", [True, False])
def test_in_a_hang_the_idle_gpus_rank_holds_up_the_spinning_ones(record, found, sms):
    for node, use in enumerate([100, (100, 0, 100, 100)]):
        job = record(gpus=4, host=f"node{node}", size=8, first_rank=4 * node)
        job.run(20, watts=600, sms=80 if sms else None)
        job.run(30, use=use, watts=130, sms=1 if sms else None).end()
    assert found() == [("hang", list(range(8))), ("holds-up", [5])]


def test_one_node_waiting_while_another_works_is_no_hang(record, found):
    record(size=4).run(10).run(30, use=0)
    record(size=4, host="node2", first_rank=2).run(40)
    assert "hang" not in dict(found())


def test_equal_stacks_merge_and_the_odd_rank_stands_out(record, report, command, found):
    job = record(gpus=8).run(10).run(5, use=0)
    for id in range(8):
        inner = ["save", "/home/a/io.py", 8] if id == 6 else ["barrier", None, None]
        job.stack(id, inner, ["main", "/home/a/sim.py", 40])
    job.write({"type": "hang", "t": job.t, "seconds": 5, "ended": True}).end()
    assert found() == [("hang", list(range(8))), ("holds-up", [6])]
    assert [stack["ranks"] for stack in report()["stacks"]] == [[6], [0, 1, 2, 3, 4, 5, 7]]
    assert "Stack of rank 6 on node1: save (io.py:8) < main (sim.py:40)" in command()[1]


def test_looks_name_the_users_own_code(record, report):
    job = record(gpus=1).run(2, use=0).stack(0, ["<module>", "/a/train.py", 1], why="look")
    library = ["read", "/venv/lib/python3.12/site-packages/PIL/Image.py", 9]
    for look in range(10):
        own = ["step", "/a/train.py", 12] if look < 2 else ["load_batch", "/a/train.py", 17]
        job.run(2, use=20).stack(0, library, own, why="look")
    (finding,) = report()["findings"]
    told = "rank 0 was in load_batch (train.py:17) in 80% of the looks while its GPU idled"
    assert told in finding["message"]


def test_the_report_says_why_there_are_no_stacks(record, report):
    record(gpus=1).run(3).stack(0, why="look", error="py-spy is not installed").end()
    (finding,) = report()["findings"]
    assert finding["kind"] == "no-stacks" and "py-spy is not installed" in finding["message"]


def test_ranks_without_a_record_are_missed(record, report):
    record(gpus=4, size=8, granted=8).run(36).end()
    (finding,) = report()["findings"]
    assert (finding["level"], finding["kind"]) == ("warning", "records-missing")
    assert "4 of 8 ranks" in finding["message"] and "(4-7)" in finding["message"]
    assert report()["account"]["unknown"] == pytest.approx(0.04)


def test_granted_gpus_without_a_rank_are_in_the_account(record, report, command):
    record(gpus=1, granted=8).run(36).end()
    (finding,) = report()["findings"]
    assert finding["kind"] == "grant-unused" and "7 of 8 GPUs" in finding["message"]
    assert report()["account"]["granted_unused"] == finding["gpu_hours"] == pytest.approx(0.07)
    assert " 0.08 " in command("--all")[1]
    assert report("--job", "77.0")["findings"] == []  # other steps may have had them


def test_a_node_that_starts_seconds_later_wastes_no_grant(record, found):
    record(size=4, granted=4, interval=0.1).run(15).end()
    record(size=4, host="node2", first_rank=2, time=START + 9, interval=0.1).run(6).end()
    assert found() == []


def test_the_gaps_between_a_farms_tasks_count(record, report, command):
    for task, start in enumerate([0, 12, 25]):
        record(gpus=8, step=str(task), launch=str(task), time=START + start).run(3, use=80).end()
    account = report()["account"]
    assert sum(account.values()) == pytest.approx(8 * 28 / 3600)
    assert account["work"] == pytest.approx(8 * 9 * 0.8 / 3600)
    assert [f["kind"] for f in report()["findings"]] == ["grant-unused"]
    assert "26% of its 0.0622 GPU-hours went into work" in command()[1]


def test_each_launch_has_a_start_up_of_its_own(record, report):
    for task in range(3):
        job = record(gpus=1, step=str(task), launch=str(task), time=START + 20 * task)
        job.run(10, use=0).run(10, mib=1024 * (5 + 20 * task)).end()
    assert [f["kind"] for f in report()["findings"]] == ["slow-start"]
    assert report()["account"]["start_up"] == pytest.approx(30 / 3600)


def test_the_schedulers_word_on_the_end_is_given(record, command):
    record().run(3).write({"type": "stopped", "t": 3, "reason": "it was cancelled"}).end()
    assert "The scheduler ended it: it was cancelled." in command()[1]


def test_a_process_that_turns_out_to_be_foreign(record, report):
    record().run(2, processes=[stranger("unknown")]).run(2, processes=[*OWN, stranger("other")])
    (finding,) = report()["findings"]
    assert finding["kind"] == "foreign-process" and "pid 4242, miner" in finding["message"]


def test_a_rank_of_a_later_launch_is_not_foreign(record, found):
    record(gpus=1).run(9, processes=[process(0, 0), stranger("other", 1001)]).end()
    record(launch="b", time=1_700_000_005).run(4).end()
    assert found() == []


def test_starved_ranks(record, found):
    record().run(10, use=40, waiting=25).end()
    assert found() == [("cpu-starved", [0, 1])]


def test_the_manual_has_every_kind_and_key(record, report):
    record().run(1)
    page, data = (ROOT / "docs" / "watching.md").read_text(), report()
    assert [k for k, (level, _) in KINDS.items() if f"| {level} | `{k}` |" not in page] == []
    assert [
        key for key in [*data, *data["gpus"][0], *data["ranks"][0]] if f"`{key}`" not in page
    ] == []
