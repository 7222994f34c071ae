"""At and past the limits of `fastbatch report`, in a process whose memory and processor time are capped."""

import gzip
import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from processes import start_python

import fastbatch as fb

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap")
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (3 << 30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from fastbatch.cli.main import main
sys.exit(main(["report", *sys.argv[1:], "--json"]))
"""
MB = 10**6


def capped(*arguments):
    printed, errors = start_python("-c", CAPPED, *arguments).communicate(timeout=120)
    assert "Traceback" not in errors
    return json.loads(printed) if printed else errors


def written(path, before, megabytes, after):
    """Members of gzip may be joined, so a huge line takes little room."""
    path.write_bytes(
        gzip.compress(before.encode()) + gzip.compress(b"a" * MB) * megabytes + gzip.compress(after.encode())
    )
    return path


@pytest.mark.parametrize(
    ("name", "before", "megabytes", "after"),
    [
        ("a.txt", "", 1000, ""),
        ("a.csv", "id,text\n1,", 1000, "\n"),
        ("a.csv", 'id,text\n1,"', 40, '"\n'),
        ("a.jsonl", '{"text": "', 1000, '"}\n'),
        ("a.jsonl", '{"text": "a"}\n{"text": "', 40, '"}\n'),
        ("a.json", '[{"text": "', 40, '"}]'),
        ("a.json", '[{"text": "', 1000, '"}]'),
        ("a.json", '{"data": [{"text": "', 40, '"}]}'),
    ],
)
def test_a_longer_line_or_row_is_refused_by_name(tmp_path, name, before, megabytes, after):
    assert "limit of 33,554,432 characters" in capped(written(tmp_path / f"{name}.gz", before, megabytes, after))


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_quoted_field_within_the_limit_is_read_and_one_past_it_is_named(tmp_path, name):
    mark = "," if name == "a.csv" else "\t"
    (path := tmp_path / name).write_text(f'id{mark}text\n1{mark}"' + 'words ""of"" it ' * (2 * MB) + '"\n')
    assert capped(path)["tokens"] == 6 * MB
    path.write_text(f'id{mark}text\n1{mark}"' + f"{'a' * 999}\n" * 40_000 + '"\n')
    assert "line 2 has a field that is longer than the limit" in capped(path)


@pytest.mark.parametrize("form", [list, lambda rows: {"data": rows}, lambda rows: {"text": [r["text"] for r in rows]}])
def test_a_document_may_be_longer_than_any_row(tmp_path, form):
    (path := tmp_path / "a.json").write_text(json.dumps(form([{"text": "a" * MB}] * 40)))
    assert capped(path)["rows"] == 40


def test_an_object_that_is_too_long_to_read_whole_is_refused(tmp_path):
    path = written(tmp_path / "a.json.gz", '{"data": [{"text": "', 1000, '"}]}')
    assert "limit of 536,870,912 characters. Save it as JSON Lines" in capped(path)


@pytest.mark.parametrize("depth", [195, 5000])
@pytest.mark.parametrize("form", ["a.jsonl", "a.json", "a.csv"])
def test_nesting_is_read_within_the_limit_and_refused_far_past_it(tmp_path, form, depth):
    chat = f'[{{"role": "user", "content": "a", "more": {"[" * depth}{"]" * depth}}}]'
    row = f'{{"messages": {chat}}}'
    content = {"a.jsonl": f"{row}\n{row}", "a.json": f"[{row}]", "a.csv": 'messages\n"' + chat.replace('"', '""') + '"'}
    (tmp_path / form).write_text(content[form])
    found = capped(tmp_path / form)
    assert found["lengths"]["max"] == 1 if depth < 200 else "nested deeper than the limit of 200 levels" in found


def test_a_histogram_is_never_expanded(tmp_path):
    (path := tmp_path / "a.csv").write_text("length,count\n" + "".join(f"{n},{10**8}\n" for n in range(1, 101)))
    found, like = capped(path, "--max-length", 90), fb.report([*range(1, 101)] * 1000, max_length=90).to_dict()
    assert (found["rows"], found["tokens"], found["cut_rows"]) == (10**10, 4995 * 10**8, 10**9)
    assert found["lengths"] == like["lengths"]
    assert found["strategies"]["random"]["padding"] == pytest.approx(like["strategies"]["random"]["padding"], abs=0.01)


def test_twenty_million_lengths(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 500, 20 * MB, np.int32)
    pyarrow.parquet.write_table(pa.table({"length": lengths}), path := tmp_path / "a.parquet")
    found = capped(path)
    assert (found["rows"], found["tokens"]) == (len(lengths), lengths.sum())


def test_a_very_long_row_is_tokenized_in_pieces_to_the_same_count(tmp_path, report, tokenizer_of, monkeypatch):
    texts = ["a b", "Some words, and others. " * 30_000, "c", "d e f"]
    (path := tmp_path / "a.txt").write_text("\n".join(texts))
    whole = report(path, "--tokenizer", "google-bert/bert-base-uncased")
    monkeypatch.setattr("fastbatch.cli.counting._LONGEST_TOKENIZED", 300_000)
    assert report(path, "--tokenizer", "google-bert/bert-base-uncased") == whole
    assert whole["tokens"] == 6 * 30_000 + 6 + 2 * 4
