import functools
import os
import re
import types

import numpy as np
import pyarrow as pa
import pytest
from processes import finish, run_python, start_python

import fastbatch as fb

TEXTS = {"text": ["a", "bb", "ccc"]}
SCRIPT = """
import os, signal, sys, time
import fastbatch as fb
from random import choice

STOP_WORDS = {"the", "a", "of", "and"}

def squares(batch):
    print("row", choice(batch["n"][:1]), flush=True)
    time.sleep(float(os.environ.get("PAUSE", 0)))
    if str(batch["n"][0]) == os.environ.get("DIE_AT"):
        os.kill(os.getpid(), signal.SIGKILL)
    return {"square": [[n * n] * len(STOP_WORDS) for n in batch["n"]]}

if os.environ.get("DIE_AT") == "end":
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
table = fb.precompute({"n": range(10)}, squares, inputs=["n"], cache_dir=sys.argv[1], batch_size=3)
assert list(table["square"]) == [[n * n] * 4 for n in range(10)]
"""


def computed(output):
    return [int(row) for row in re.findall(r"row (\d+)", output)]


def test_another_process_finds_the_result(tmp_path):
    assert computed(run_python("-c", SCRIPT, tmp_path, env={"PYTHONHASHSEED": "1"})) == [0, 3, 6, 9]
    assert computed(run_python("-c", f"\n\n{SCRIPT}", tmp_path, env={"PYTHONHASHSEED": "2"})) == []
    assert computed(run_python("-c", SCRIPT.replace("n * n] * len", "n ** 2] * len"), tmp_path)) == [0, 3, 6, 9]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize(
    ("point", "torn", "rest"), [("0", 0, [0, 3, 6, 9]), ("6", 0, [6, 9]), ("6", 5, [3, 6, 9]), ("end", 0, [])]
)
def test_a_killed_run_goes_on_from_its_last_whole_chunk(tmp_path, point, torn, rest):
    run_python("-c", SCRIPT, tmp_path, env={"DIE_AT": point}, status=-9)
    (journal,) = tmp_path.glob("*.journal")
    os.truncate(journal, journal.stat().st_size - torn)
    assert computed(run_python("-c", SCRIPT, tmp_path)) == rest
    assert not journal.exists()


def test_two_processes_at_once_compute_it_once(tmp_path):
    processes = [start_python("-c", SCRIPT, tmp_path, env={"PAUSE": "0.3"}) for _ in range(2)]
    assert sorted(computed(finish(process)) for process in processes) == [[], [0, 3, 6, 9]]


def test_only_inputs_are_read_and_only_they_matter(tmp_path):
    calls = []

    def lengths(batch):
        calls.append(batch)
        return {"n": [len(text) for text in batch["text"]]}

    for data in (
        TEXTS | {"other": [1, 2, 3]},
        pa.concat_tables([pa.table({"text": ["a"]}), pa.table({"text": ["bb", "ccc"]})]),
    ):
        assert list(fb.precompute(data, lengths, inputs=["text"], cache_dir=tmp_path)) == [{"n": 1}, {"n": 2}, {"n": 3}]
    assert calls == [TEXTS]
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.arrow")}
    first = fb.Table(TEXTS) | fb.precompute(TEXTS, lengths, inputs="text", cache_dir=tmp_path)
    second = fb.precompute(first, lambda batch: {"twice": np.array(batch["n"]) * 2}, inputs="n", cache_dir=tmp_path)
    assert (first | second)[2] == {"text": "ccc", "n": 3, "twice": 6}
    assert before == {path: path.stat().st_mtime_ns for path in before}


def repeat(batch, value):
    return {"x": [value] * len(batch["text"])}


class Scaler:
    def __init__(self, value):
        self.weights = np.array([value])

    def __call__(self, batch):
        return repeat(batch, int(self.weights[0]))


def module_with(value):
    module = types.ModuleType("settings")
    module.N = value
    return module


def from_source(source):
    namespace = {"repeat": repeat}
    exec(source, namespace)
    return namespace["fn"]


@pytest.mark.parametrize(
    "make",
    [
        lambda value: lambda batch: repeat(batch, value),
        lambda value: lambda batch, default=value: repeat(batch, default),
        lambda value: functools.partial(repeat, value=value),
        Scaler,
        lambda value: functools.partial(lambda batch, p: repeat(batch, int(p.pattern)), p=re.compile(str(value))),
        lambda value: functools.partial(lambda batch, settings: repeat(batch, settings.N), settings=module_with(value)),
        lambda value: from_source(f"fn = lambda batch: repeat(batch, fn.n)\nfn.n = {value}"),
        lambda value: Scaler(value).__call__,
        lambda value: from_source(f"fn = lambda batch: repeat(batch, {value})"),
        lambda value: from_source(f"TABLE = {{'k': [{value}]}}\nfn = lambda batch: repeat(batch, TABLE['k'][0])"),
        lambda value: from_source(
            f"import functools\n@functools.cache\ndef helper(): return {value}\nfn = lambda b: repeat(b, helper())"
        ),
        lambda value: from_source(f"class Settings:\n    n = {value}\nfn = lambda batch: repeat(batch, Settings.n)"),
    ],
)
def test_a_changed_function_is_never_stale(tmp_path, make):
    for value in (1, 2, 1):
        assert list(fb.precompute(TEXTS, make(value), inputs="text", cache_dir=tmp_path)["x"]) == [value] * 3
    assert len(list(tmp_path.glob("*/manifest.json"))) == 2


def test_changed_input_or_key_is_never_stale(tmp_path):
    def describe(batch):
        return {"x": [f"{value!r} {os.environ.get('FASTBATCH_TEST_MARK')}" for value in batch["v"]]}

    inputs = [
        ["ab", "c"],
        ["a", "bc"],
        ["bc", "a"],
        [b"bc", b"a"],
        ["bc", None],
        [[1], [2]],
        [[1, 2], []],
        [1, 2],
        [1.0, 2.0],
        [{"a": 1}],
        [{"b": 1}],
    ]
    with pytest.MonkeyPatch.context() as patch:
        for mark, values in [*(("old", values) for values in inputs), ("new", inputs[0])]:
            patch.setenv("FASTBATCH_TEST_MARK", mark)
            found = fb.precompute(pa.table({"v": values}), describe, inputs="v", cache_dir=tmp_path, key=mark)
            assert list(found["x"]) == [f"{value!r} {mark}" for value in values]


def test_types_widen_across_batches(tmp_path):
    columns = {"ids": [[], [1], [2**40]], "score": [1, 2.5, 3], "note": [None, "a", None]}
    table = fb.precompute(
        {"n": range(3)},
        lambda b: {k: [v[b["n"][0]]] for k, v in columns.items()},
        inputs="n",
        cache_dir=tmp_path,
        batch_size=1,
    )
    assert {name: list(table[name]) for name in columns} == columns


def test_an_empty_dataset(tmp_path):
    assert (
        len(fb.Table({"n": []}) | fb.precompute({"n": []}, lambda batch: {"x": []}, inputs="n", cache_dir=tmp_path))
        == 0
    )


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda batch: [1], "must return a dict"),
        (lambda batch: {"x": [1, 2]}, "column 'x': fn returned 2 values for the 1 rows from row 0"),
        (lambda batch: {batch["text"][0]: [1]}, "the same columns"),
        (lambda batch: {"x": ["text" if batch["text"] == ["bb"] else 1]}, "column 'x', from row 1, holds"),
        (lambda batch: {"x": [b"bytes" if batch["text"] == ["bb"] else "text"]}, "column 'x', from row 1, holds"),
        (lambda batch: {"x": [object()]}, "column 'x', row 0 cannot be stored"),
    ],
)
def test_bad_results(tmp_path, fn, message):
    with pytest.raises(ValueError, match=message):
        fb.precompute(TEXTS, fn, inputs="text", cache_dir=tmp_path, batch_size=1)


def test_a_function_that_keeps_state_is_resumed_and_found_again(tmp_path):
    def make():
        seen = []

        def fn(batch):
            seen.extend(batch["n"])
            if seen == [0, 1]:
                raise KeyboardInterrupt
            return {"x": batch["n"]}

        return seen, lambda rows: fb.precompute({"n": rows}, fn, inputs="n", cache_dir=tmp_path, batch_size=1)

    seen, run = make()
    with pytest.raises(KeyboardInterrupt):
        run([0, 1, 2])
    run([0, 1, 2]), run([7])
    assert seen == [0, 1, 1, 2, 7]
    seen, run = make()
    assert (list(run([0, 1, 2])["x"]), list(run([7])["x"]), seen) == ([0, 1, 2], [7], [])
