"""`precompute` and the files that its function reads."""

import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest

import fastbatch as fb


def by_python(path):
    return Path(path).read_text()


def by_compiled_code(path):
    with pa.OSFile(str(path)) as file:
        return file.read().decode()


def for_update(path):
    with open(path, "r+") as file:
        return file.read()


def in_a_thread(path):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(by_python, path).result()


@pytest.fixture
def folder(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(name)
    return tmp_path


@pytest.mark.parametrize(
    ("read", "inputs"),
    [
        (by_python, "whole paths"),
        (by_python, "stems"),
        (in_a_thread, "stems"),
        (by_compiled_code, "whole paths"),
        (by_compiled_code, "names"),
        (by_compiled_code, "stems"),
        (for_update, "stems"),
    ],
)
def test_a_result_is_used_until_a_file_changes(folder, read, inputs):
    form = {"whole paths": f"{folder}/{{}}.txt", "names": "{}.txt", "stems": "{}"}[inputs]
    log = folder / "calls.log"

    def texts(batch):
        with log.open("a") as file:
            file.write("x")
        return {"text": [read((folder / name).with_suffix(".txt")) for name in batch["file"]]}

    def run():
        data = {"file": [form.format(name) for name in "abc"]}
        return fb.precompute(data, texts, inputs="file", cache_dir=folder / "cache", batch_size=2)["text"]

    first = run()
    assert (first, run(), log.read_text()) == ([*"abc"], [*"abc"], "xx")
    before = (folder / "c.txt").stat()
    (folder / "c.txt").write_text("d")
    os.utime(folder / "c.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (run(), run(), first, log.read_text()) == ([*"abd"], [*"abd"], [*"abc"], "xxxx")


def test_an_interrupted_run_starts_anew_if_a_file_has_changed(folder):
    def texts(batch):
        return {"text": [(folder / f"{name}.txt").read_text() for name in batch["file"]]}

    def run():
        return fb.precompute({"file": [*"abz"]}, texts, inputs="file", cache_dir=folder / "cache", batch_size=1)

    with pytest.raises(FileNotFoundError):
        run()
    (folder / "a.txt").write_text("new")
    (folder / "z.txt").write_text("z")
    assert run()["text"] == ["new", "b", "z"]


def test_a_function_whose_state_cannot_be_seen_needs_a_key(tmp_path):
    lock, database = threading.Lock(), sqlite3.connect(":memory:")

    def locked(batch):
        with lock:
            return {"twice": batch["n"]}

    def asked(batch):
        return {"twice": [database.execute("select 2 * ?", [n]).fetchone()[0] for n in batch["n"]]}

    options = {"inputs": "n", "cache_dir": tmp_path}
    assert fb.precompute({"n": [1]}, locked, **options)["twice"] == [1]
    with pytest.raises(ValueError, match=r"Connection.*Pass key="):
        fb.precompute({"n": [1]}, asked, **options)
    assert fb.precompute({"n": [1]}, asked, key=1, **options)["twice"] == [2]
    database.close()


def test_a_file_that_is_added_to_a_listed_folder_counts(folder):
    def counted(batch):
        return {"files": [len([*folder.glob("*.txt")])]}

    def run():
        return fb.precompute({"n": [0]}, counted, inputs="n", cache_dir=folder / "cache")["files"]

    assert run() == [3]
    (folder / "d.txt").touch()
    assert run() == [4]


@pytest.mark.parametrize("row", [0, 40, 199])
def test_a_result_without_a_list_of_files_is_not_used_if_any_row_names_one(folder, row):
    def texts(batch):
        return {"text": [by_compiled_code(name) if "/" in name else name for name in batch["file"]]}

    def run():
        names = [str(folder / "a.txt") if number == row else "none" for number in range(200)]
        return fb.precompute({"file": names}, texts, inputs="file", cache_dir=folder / "cache")["text"][row]

    assert run() == "a"
    # As the first two releases left it: under the plain name, and with no list.
    (listed,) = (folder / "cache").glob("*.files")
    plain, stamped, _ = listed.name.split(".")
    listed.with_name(stamped).rename(listed.with_name(plain))
    listed.unlink()
    (folder / "a.txt").write_text("new")
    assert run() == "new"


@pytest.mark.parametrize("named_by", ["the function", "a row's stem", "a row's path"])
def test_a_file_that_was_looked_for_counts_once_it_is_there(folder, named_by):
    log = folder / "calls.log"

    def by_function(batch):
        return [(folder / "z.txt").exists() for _ in batch["file"]]

    def by_stem(batch):
        return [(folder / f"{name}.txt").exists() for name in batch["file"]]

    def by_path(batch):
        return list(map(os.path.exists, batch["file"]))

    paths = [str(folder / f"{name}.txt") for name in "az"]
    look, files = {
        "the function": (by_function, [0, 1]),
        "a row's stem": (by_stem, [*"az"]),
        "a row's path": (by_path, paths),
    }[named_by]

    def found(batch):
        with log.open("a") as file:
            file.write("x")
        return {"found": look(batch)}

    def run():
        return fb.precompute({"file": files}, found, inputs="file", cache_dir=folder / "cache")["found"][1]

    assert not run()
    (folder / "unrelated.out").touch()
    assert not run() and log.read_text() == "x"
    (folder / "z.txt").touch()
    assert run() and run() and log.read_text() == "xx"
