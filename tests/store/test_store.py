import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import references
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from processes import finish, run_python, start_python

import fastbatch as fb

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits or links")
OLD = {"input_ids": [[1, 2], [3], []], "text": ["a", "é", ""]}


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text("utf-8"))


def columns_of(table):
    return {name: list(table[name]) for name in table.column_names}


def same(a, b):
    if isinstance(a, np.ndarray):
        return isinstance(b, np.ndarray) and (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    return a == b if isinstance(a, dict) else repr(a) == repr(b)


integers = st.integers(-(2**63), 2**63 - 1) | st.integers(0, 9)
shaped = st.tuples(st.sampled_from(["?", "u1", "i2", "i8", "u8", "f2", "f4", "f8"]), st.integers(0, 3)).map(
    lambda kind: arrays.arrays(kind[0], arrays.array_shapes(min_dims=kind[1], max_dims=kind[1], min_side=0, max_side=3))
)
plain = st.sampled_from(
    [
        integers,
        st.floats(),
        st.booleans(),
        st.text(),
        st.none() | st.text(),
        st.binary(),
        st.lists(integers),
        st.lists(st.floats()),
        st.lists(st.text()),
        st.lists(st.lists(integers)),
        st.fixed_dictionaries({"a": integers, "b": st.text()}),
    ]
)


@references.quick
@given(
    values=(plain | shaped).flatmap(lambda kind: st.lists(kind, max_size=6)),
    name=st.text(),
    compression=st.sampled_from([None, "zstd", "lz4"]),
)
def test_round_trip(tmp_path_factory, values, name, compression):
    folder = tmp_path_factory.mktemp("store") / "table"
    fb.save({name: values}, folder, compression=compression)
    found = list(fb.load(folder)[name])
    assert len(found) == len(values)
    assert all(map(same, values, found))


def test_a_store_of_format_1_opens_whole():
    table = fb.load(Path(__file__).parents[1] / "golden" / "store-v1")
    assert list(table["input_ids"]) == [[1, 2, 3], [], [70_000]]
    assert list(table["text"]) == ["plain", "नमस्ते", None]
    assert list(table["label"]) == [0, 1, 2]
    assert list(table["compressed"]) == [[7] * 2000] * 3
    assert all(map(same, table["latents"], [np.arange(2 * n, dtype="f2").reshape(2, n) for n in (1, 3, 0)]))


def test_files_are_readable_with_pyarrow_alone_and_names_stay_inside(tmp_path):
    columns = {name: [name] for name in ["../up", "a/b", "", "CON", "A", "a", "\0", "x" * 999, "हिन्दी"]}
    fb.save(columns, tmp_path / "t")
    assert os.listdir(tmp_path) == ["t"]
    assert "हिन्दी" in (tmp_path / "t" / "manifest.json").read_text("utf-8")
    entries = manifest_of(tmp_path / "t")["columns"]
    assert {
        e["name"]: pa.ipc.open_file(tmp_path / "t" / e["file"]).read_all()[0].to_pylist() for e in entries
    } == columns


def test_adding_a_column_leaves_the_other_files_untouched(tmp_path):
    fb.save(OLD, tmp_path)
    before = {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in tmp_path.glob("*.arrow")}
    fb.save(fb.load(tmp_path) | {"label": [0, 1, 2]}, tmp_path)
    assert before == {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in before}
    assert columns_of(fb.load(tmp_path)) == OLD | {"label": [0, 1, 2]}
    fb.save({"label": [5]}, tmp_path)
    assert columns_of(fb.load(tmp_path)) == {"label": [5]}


def test_a_loaded_table_pickles_by_path(tmp_path):
    fb.save({"ids": [[1] * 10**5] * 3}, tmp_path)
    pickled = pickle.dumps(fb.load(tmp_path).split(10**5 - 1, column="ids"))
    assert len(pickled) < 2000
    assert pickle.loads(pickled)[1] == {"ids": [1]}


def test_only_what_is_large_and_shrinks_is_compressed(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (2, 9000), np.uint8)
    fb.save({"small": [0, 0], "noise": noise, "zeros": noise * 0}, tmp_path, compression="zstd")
    assert [entry["compression"] for entry in manifest_of(tmp_path)["columns"]] == [None, None, "zstd"]


def test_save_does_not_replace_what_is_not_ours(tmp_path):
    for name in ("notes.txt", "manifest.json"):
        (tmp_path / name).write_text("{}")
        for target in (tmp_path, tmp_path / name):
            with pytest.raises(FileExistsError, match="will not be replaced"):
                fb.save(OLD, target)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "{}", "manifest.json": "{}"}


def test_values_that_cannot_be_stored_leave_nothing(tmp_path):
    for values in (["a", object()], [b"a", "b"], [{"a": b"a"}, {"a": "b"}], [np.zeros(1), np.zeros((1, 1))]):
        with pytest.raises(ValueError, match="column 'x', row 1"):
            fb.save({"fine": [1, 2], "x": values}, tmp_path / "t")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=2), "version 2.*upgrade"),
        (lambda m: m.update(rows=9), "3 rows, not 9"),
        (lambda m: m.update(columns=7), "damaged"),
        (lambda m: m["columns"][0].update(kind="array", dtype="O", rank=1), "damaged"),
        (lambda m: m["columns"][0].update(file="../" + m["columns"][0]["file"]), "outside"),
    ],
)
def test_a_bad_manifest(tmp_path, change, message):
    fb.save(OLD, tmp_path / "t")
    manifest = manifest_of(tmp_path / "t")
    shutil.copy(tmp_path / "t" / manifest["columns"][0]["file"], tmp_path)
    change(manifest)
    (tmp_path / "t" / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=message):
        fb.load(tmp_path / "t")


@pytest.mark.parametrize(("column", "offsets"), [(0, [0, 2, 3, 3]), (1, [0, 1, 3, 3])])
def test_damaged_files(tmp_path, column, offsets):
    fb.save(OLD, tmp_path)
    path = tmp_path / manifest_of(tmp_path)["columns"][column]["file"]
    whole, offsets = path.read_bytes(), np.array(offsets, "<i8").tobytes()
    assert offsets in whole
    for damaged, message in (
        (whole[:-9], "truncated"),
        (bytes(len(whole)), "damaged"),
        (whole.replace(offsets, np.array([0, 2**40, 3, 3], "<i8").tobytes()), "row 0: its offsets"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=message):
            fb.load(tmp_path)


SAVE_UNTIL_KILLED = """
import os, signal, sys
import fastbatch as fb

waits, sync = int(sys.argv[2]), os.fsync
def dying_sync(descriptor):
    global waits
    waits -= 1
    os.kill(os.getpid(), signal.SIGKILL) if not waits else sync(descriptor)
os.fsync = dying_sync
fb.save({"a": [1], "b": ["new"]}, sys.argv[1])
"""


@posix_only
@pytest.mark.parametrize("replacing", [False, True])
@pytest.mark.parametrize("point", range(1, 6))
def test_a_kill_leaves_one_whole_version_or_none(tmp_path, replacing, point):
    folder = tmp_path / "t"
    if replacing:
        fb.save(OLD, folder)
    run_python("-c", SAVE_UNTIL_KILLED, folder, point, status=-9)
    if replacing:
        assert columns_of(fb.load(folder)) == (OLD if point < 5 else {"a": [1], "b": ["new"]})
    else:
        assert not folder.exists()
    fb.save(OLD, folder)
    assert columns_of(fb.load(folder)) == OLD
    assert len(list(folder.glob("*.arrow"))) == 2


@posix_only
def test_a_full_disk_leaves_the_old_version(tmp_path):
    fb.save(OLD, tmp_path)
    before = set(tmp_path.glob("*.arrow"))
    script = """
import resource, sys, numpy, fastbatch as fb
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    fb.save({"fits": [1], "x": numpy.zeros((1, 10**5))}, sys.argv[1])
except OSError as error:
    print(error)
"""
    assert "too large" in run_python("-c", script, tmp_path)
    assert columns_of(fb.load(tmp_path)) == OLD
    assert set(tmp_path.glob("*.arrow")) == before


@posix_only
def test_two_processes_that_save_and_load_at_once_see_whole_tables(tmp_path):
    script = """
import sys, fastbatch as fb
for _ in range(25):
    fb.save({"a": [sys.argv[2]], "b": [sys.argv[2]]}, sys.argv[1])
    row = fb.load(sys.argv[1])[0]
    print(row["a"] + row["b"])
"""
    for process in [start_python("-c", script, tmp_path / "t", mark) for mark in "xy"]:
        assert set(finish(process).split()) <= {"xx", "yy"}


def test_another_caches_arrow_files_are_not_taken_for_ours(tmp_path):
    (tmp_path / f"{'a' * 32}.arrow").touch()
    with pytest.raises(FileExistsError):
        fb.save(OLD, tmp_path)
    assert len(os.listdir(tmp_path)) == 1


def test_times_and_missing_numbers_round_trip(tmp_path):
    times = np.array(["2020-01-01", "2021-02-03"], "M8[us]")
    fb.save({"time": times, "score": [1.5, None]}, tmp_path)
    assert columns_of(fb.load(tmp_path)) == {"time": times.tolist(), "score": [1.5, None]}
