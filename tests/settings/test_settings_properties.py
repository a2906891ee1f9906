"""Property tests of the settings' parsers."""

import os
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hpcdev import HpcdevError, cli, ranges
from hpcdev.settings import spelling
from hpcdev.settings.resolve import from_keywords, resolve
from hpcdev.settings.table import TABLE

from rig.fuzz import seeded


def soup(*pieces):
    """Random characters alone would seldom get past a parser's first check."""
    piece = st.sampled_from(pieces)
    stray = st.characters(codec="utf-8")
    return st.lists(st.one_of(piece, piece, piece, stray), max_size=12).map("".join)


KEYS = [setting.key for setting in TABLE]
CONFIGS = [path.read_bytes() for path in sorted(Path(__file__).parents[2].glob("configs/*"))]
SYNTAX = [*"\n\t :-[]{},#'\"|>?!%\\\0", ": ", "- ", "\n  ", "\n---\n", "&a ", "*a", "<<: ", '"\\U']

texts = soup(*"0123456789,-. []~/*", "all", "none", "GiB", "h", "true", "cpu", "9" * 20, "\ud800")
anything = st.recursive(
    texts | st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from([*KEYS, "hpcdev", "hosts", "*", 1, None]), inner, max_size=3
        )
    ),
    max_leaves=6,
)
yaml_texts = soup(*SYNTAX, "hpcdev:", "hosts:", "deviceMap", "deviceOffset", "mps", "1", "a")


@seeded(100)
@given(anything)
def test_a_value_is_refused_or_reads_back_as_it_is_shown(value):
    for key in KEYS:
        try:
            found = resolve("n", None, from_keywords({key: value}))
        except HpcdevError:
            continue
        # Names and paths can hold commas and spaces; amounts are shown rounded.
        if key in found.given and key not in ("deviceExclude", "lockDir", "logDir"):
            written = found.written(key)
            if key not in ("waitTimeout", "minFreeMemory") and len(written) < 8000:
                assert resolve("n", None, from_keywords({key: written})).values == found.values


@seeded(100)
@given(anything)
def test_any_mapping(value):
    for config in ({"hpcdev": value}, {"hpcdev": {"hosts": value}}, {"deviceMap": value}):
        with suppress(HpcdevError):
            resolve("n", config)


@seeded(100)
@given(
    name=st.sampled_from([s.variable for s in TABLE]) | texts.map("HPCDEV_{}".format), text=texts
)
def test_any_variable(name, text):
    with pytest.MonkeyPatch.context() as patch, suppress(HpcdevError):
        patch.setattr(os, "environ", {name: text})  # a real one could not hold all of them
        resolve("n")


@pytest.mark.usefixtures("either_parser")
@seeded(100)
@given(
    original=st.sampled_from([b"", *CONFIGS]),
    edits=st.lists(
        st.tuples(
            st.integers(0, 300),
            st.integers(0, 8),
            yaml_texts.map(str.encode) | st.binary(max_size=4),
        ),
        max_size=3,
    ),
)
def test_a_damaged_file_is_read_or_refused_by_name(original, edits, read):
    data = bytearray(original)
    for back, length, piece in edits:  # from the end, since the files start with comments
        start = max(len(data) - back, 0)
        data[start : start + length] = piece
    try:
        read(bytes(data), "gpu007")
    except HpcdevError as error:
        assert "p.yaml" in str(error)


@pytest.mark.usefixtures("either_parser")
@seeded(100)
@given(
    own=st.dictionaries(yaml_texts, st.lists(yaml_texts, max_size=2) | yaml_texts, max_size=3),
    indices=st.lists(st.integers(0, 99), min_size=1, max_size=8),
    flow=st.booleans(),
    style=st.sampled_from([None, '"', "'", "|", ">"]),
    width=st.sampled_from([10, 80]),
)
def test_what_pyyaml_writes_is_read(own, indices, flow, style, width, read):
    data = {"simulation": own, "hpcdev": {"deviceMap": indices}}
    text = yaml.safe_dump(data, default_flow_style=flow, default_style=style, width=width)
    assert read(text).device_map == tuple(indices)


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize("escape", [r"\ud800", r"\Uffffffff", r"\U00110000"])
def test_an_escape_that_is_no_character_is_refused(escape, refusal):
    # Found by fuzzing. The two parsers fail in different places, and not always as YAMLError.
    assert "p.yaml" in refusal(f'hpcdev:\n  logDir: "{escape}"\n')


@seeded(100)
@given(pattern=soup(*"[]-,*?!^019az. ", "gpu", "[01-16]", "[z-a]"), host=soup(*"019.-", "gpu"))
def test_any_host_pattern(pattern, host):
    with suppress(HpcdevError):
        resolve(host, {"hpcdev": {"hosts": {pattern: {"mps": True}}}})


@seeded(100)
@given(
    spans=st.lists(st.tuples(st.integers(0, 120), st.integers(0, 9)), min_size=1, max_size=2),
    width=st.integers(1, 3),
    near=st.tuples(st.integers(-2, 11), st.integers(1, 3)),
)
def test_a_range_fits_the_hosts_of_its_expansion(spans, width, near):
    pattern = "".join(f"n[{a:0{width}}-{a + more:0{width}}]" for a, more in spans)
    choices = [[f"n{i:0{width}}" for i in range(a, a + more + 1)] for a, more in spans]
    host = "".join(f"n{max(a + near[0], 0):0{near[1]}}" for a, _ in spans)
    found = resolve(host, {"hpcdev": {"hosts": {pattern: {"mps": True}}}})
    assert found.mps == (host in map("".join, product(*choices)))


@seeded(100)
@given(st.lists(st.integers(0, 12) | st.integers(0, 65535)))
def test_a_cpu_list_survives_joining(numbers):
    assert ranges.parse(ranges.join(numbers)) == tuple(numbers)
    assert ranges.from_bits(sum(1 << number for number in set(numbers))) == set(numbers)


def test_cpu_lists_as_the_kernel_writes_them():
    assert ranges.parse("0-2,8,10-11\n") == (0, 1, 2, 8, 10, 11)
    assert ranges.parse("\n") == ()
    assert ranges.join([0, 1, 2, 8, 10, 11]) == "0-2,8,10-11"
    assert len(ranges.parse("0-65535")) == 65536


@seeded(100)
@given(soup(*"0123456789,-: .", "0-7", "65536"))
def test_any_cpu_list(text):
    with suppress(ValueError):
        assert all(0 <= number <= 65535 for number in ranges.parse(text))
    assert cli.main(["plan", "--node", "perlmutter", "--json", f"--rank-cpus={text}"]) in (0, 2)


@seeded(100)
@given(word=st.text("abcde", max_size=8), place=st.integers(0, 8), letter=st.sampled_from("abx"))
def test_one_slip_is_within_one_edit(word, place, letter):
    head, tail = word[:place], word[place:]
    for slip in (letter + tail, tail[1:], letter + tail[1:], tail[:2][::-1] + tail[2:]):
        assert spelling.within(head + slip, word, 1)
    assert not spelling.within(f"x{word}x", word, 1)
