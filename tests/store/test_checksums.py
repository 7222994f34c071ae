import errno
import os
import random
from pathlib import Path

import pytest
from processes import run_python

import fastbatch as fb

COLUMNS = {"input_ids": [[n] * 9 for n in range(50)], "text": [f"row {n}" for n in range(50)]}


def test_any_flipped_bit_is_found_and_its_file_named(tmp_path):
    fb.save(COLUMNS, folder := tmp_path / "table")
    generator = random.Random(0)
    for path in folder.glob("*.arrow"):
        whole = path.read_bytes()
        for at in generator.sample(range(len(whole)), 150):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << generator.randrange(8)]) + whole[at + 1 :])
            with pytest.raises(ValueError, match=f"{path.name}, is damaged"):
                fb.load(folder, verify=True)
        path.write_bytes(whole)
    assert list(fb.load(folder, verify=True)) == list(fb.Table(COLUMNS))


def test_text_that_is_no_longer_text_names_its_row(tmp_path):
    fb.save({"text": COLUMNS["text"]}, folder := tmp_path / "table")
    (path,) = folder.glob("*.arrow")
    path.write_bytes(path.read_bytes().replace(b"row 17", b"\xffow 17"))
    with pytest.raises(ValueError, match=r"row 17 holds text that is not UTF-8.*verify=True"):
        list(fb.load(folder))


def test_a_table_without_checksums_opens_and_says_so():
    with pytest.warns(UserWarning, match="has no checksum"):
        assert len(fb.load(Path(__file__).parents[1] / "golden" / "store-v1", verify=True))


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EIO])
def test_a_file_system_that_cannot_sync_is_no_failure_but_one_that_fails_is(tmp_path, monkeypatch, code):
    def refuse(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", refuse)
    if code == errno.EIO:
        with pytest.raises(OSError, match="Input/output"):
            fb.save(COLUMNS, tmp_path / "table")
    else:
        fb.save(COLUMNS, tmp_path / "table")
    assert (tmp_path / "table").exists() == (code == errno.EINVAL)


def test_a_package_on_the_python_path_is_known_by_its_version(tmp_path):
    (info := tmp_path / "moody-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: moody\nVersion: 1.0\n")
    (info / "RECORD").write_text("moody.py,,\n")
    (tmp_path / "moody.py").write_text("import time\nSTARTED = time.time()\ndef one(): return 1 + 0 * STARTED\n")
    script = f"""
import fastbatch as fb, moody
fb.precompute({{"x": [1]}}, lambda _: print("ran") or {{"y": [moody.one()]}}, inputs="x", cache_dir={str(tmp_path)!r})
"""
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]).strip(os.pathsep)
    assert [run_python("-c", script, env={"PYTHONPATH": paths}).strip() for _ in range(2)] == ["ran", ""]


@pytest.mark.filterwarnings("error")
def test_a_stored_table_with_checksums_passes_them():
    table = fb.load(Path(__file__).parents[1] / "golden" / "store-v1-checksums", verify=True)
    assert list(table) == [{"input_ids": [5, 6], "text": "one"}, {"input_ids": [7], "text": "två"}]
