"""The findings on records of real programs, as 1.1 wrote them on an H100 at one sample a second.

The programs are in tests/gpu/programs. What is right for each follows from how it was made.
"""

import json
from pathlib import Path

import pytest

RECORDS = Path(__file__).parent / "records"
RIGHT = {
    "kernels-abort": "hang",
    "kernels-copies": "low-use",
    "kernels-deadlock": "hang",
    "kernels-leak": "memory-growing",
    "kernels-long": None,
    "kernels-setup": "slow-start",
    "kernels-stencil": None,
    "train-checkpoint": "idle-stretch",
    "train-hang": "hang",
    "train-healthy": "slow-start",  # 17 s of imports from a cold disk
    "train-small": "low-use",
    "train-starved": "low-use",
    "water-eight-mps": None,
    "water-four-sliced": "time-sliced",
    "water-one": None,
    # Those of phases.py, which are meant to fool the rules:
    "cache-fills": None,
    "heavy-then-narrow": None,
    "heavy-then-sparse": None,
    "heavy-then-tiny": None,
    "light-then-spin": "hang",
    "seventy-percent": None,
    "writes-results": None,
}


def lines_of(name, sm_activity=True):
    lines = [json.loads(text) for text in (RECORDS / f"{name}.jsonl").read_text().splitlines()]
    for gpu in (gpu for line in lines if line["type"] == "sample" for gpu in line["gpus"]):
        gpu[2] = gpu[2] if sm_activity else None
    return lines


def slowed(lines, factor=500):
    """The same samples, further apart."""
    lines[0]["interval"] *= factor
    for line in lines[1:]:
        line["t"] *= factor
        for gpu in line["gpus"] if line["type"] == "sample" else ():
            gpu[5] = None  # the joules
    return lines


def repeated(lines, times=300):
    """Each sample many times over, at the same interval."""
    longer, before = [], 0
    for line in lines[1:]:
        end = line["t"] * times
        if line["type"] == "sample":
            line["gpus"] = [[*gpu[:5], None, *gpu[6:]] for gpu in line["gpus"]]
            longer += [line | {"t": t} for t in range(before + 1, int(end))]
            before = int(end)
        longer.append(line | {"t": end})
    return [lines[0], *sorted(longer, key=lambda line: line["t"])]


@pytest.fixture
def judged(watch, command):
    def judge(lines):
        (watch / "job.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        report = json.loads(command("--json")[1])
        assert report["damaged_lines"] == 0
        assert sum(report["account"].values()) == pytest.approx(report["gpu_hours"])
        return report

    return judge


def warnings(report):
    return [finding["kind"] for finding in report["findings"] if finding["level"] != "note"]


with_and_without_sms = pytest.mark.parametrize("sm_activity", [True, False])


@with_and_without_sms
@pytest.mark.parametrize("name", RIGHT)
def test_a_record_gets_its_finding_and_no_other(judged, name, sm_activity):
    assert warnings(judged(lines_of(name, sm_activity))) == [RIGHT[name]] * bool(RIGHT[name])


@pytest.mark.slow
@with_and_without_sms
@pytest.mark.parametrize("stretch", [slowed, repeated])
@pytest.mark.parametrize("name", RIGHT)
def test_so_does_a_record_of_hours(judged, name, stretch, sm_activity):
    found = judged(stretch(lines_of(name, sm_activity)))["findings"]
    unrelated = [
        f["message"]
        for f in found
        if f["level"] != "note" and f["kind"] not in (RIGHT[name], "slow-start")
        if "after the last work" not in f["message"]
    ]
    assert unrelated == []
    assert RIGHT[name] in [None, *(f["kind"] for f in found)]


@with_and_without_sms
def test_more_runs_may_fit_beside_one_of_openmm(judged, sm_activity):
    def notes(name):
        return [f["kind"] for f in judged(lines_of(name, sm_activity))["findings"]]

    assert notes("water-one") == ["room-to-spare"]
    assert notes("kernels-stencil") == notes("kernels-long") == notes("water-eight-mps") == []


@with_and_without_sms
@pytest.mark.parametrize(
    ("name", "key", "seconds"),
    [
        ("kernels-setup", "start_up", 12.6),  # 0.7 of 18 s
        ("kernels-deadlock", "hung", 15),
        ("kernels-abort", "hung", 14),
        ("kernels-long", "work", 17),
        ("seventy-percent", "gaps", 3.6),  # 0.3 of 12 s
        ("writes-results", "after_last_work", 3),
        ("five-percent", "work", 0.3),  # 0.05 of the 6 s after it had compiled its kernels
        ("bursts", "work", 4),  # twelve of a third of a second
    ],
)
def test_the_account_has_what_the_program_did(judged, name, key, seconds, sm_activity):
    account = judged(lines_of(name, sm_activity))["account"]
    assert 3600 * account[key] == pytest.approx(seconds, abs=min(1, seconds / 4))


def test_work_between_the_instants_of_utilization_is_no_pause(judged):
    assert warnings(judged(lines_of("bursts"))) == ["low-use"]


def test_a_steady_five_percent_is_work(judged):
    assert warnings(judged(slowed(lines_of("five-percent"), 1.2))) == []


def test_output_shows_that_narrow_kernels_make_progress(judged):
    """heavy-then-narrow on an H200, recorded with `written`, and as a rank that may have peers."""
    lines = lines_of("narrow-with-output")
    lines[0]["size"] = None
    assert warnings(judged(lines)) == []


def test_a_short_hang_that_hang_timeout_ended_has_its_stack(judged):
    """kernels.py abort on an H200, without SM activity."""
    report = judged(lines_of("abort-ended"))
    assert (
        warnings(report) == ["hang"] and "hangTimeout ended it" in report["findings"][0]["message"]
    )
    assert report["stacks"][0]["frames"][0]["file"].endswith("kernels.py")


def test_the_remedy_fits_what_the_cpu_did(judged):
    (busy,), (asleep,) = (
        judged(lines_of(name))["findings"] for name in ("train-starved", "train-checkpoint")
    )
    assert "a core was busy" in busy["message"] and "The CPU holds the GPU up" in busy["remedy"]
    assert "slept" in asleep["message"] and "checkpoint" in asleep["remedy"]
    assert "in 2 pauses of up to 3.0 s and after the last work" in asleep["message"]
    assert 3600 * busy["gpu_hours"] == pytest.approx(0.8 * 16, abs=1)


@pytest.mark.parametrize("name", ["train-small", "water-four-sliced", "water-one"])
def test_it_points_to_tune_where_sharing_can_help(judged, name):
    assert any("`hpcdev tune`" in f["remedy"] for f in judged(lines_of(name))["findings"])
