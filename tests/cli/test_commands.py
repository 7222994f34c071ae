import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from PIL import Image

import fastbatch as fb
from fastbatch.cli.demo import standard_library_docstrings
from fastbatch.cli.main import main


@pytest.mark.parametrize(
    ("name", "columns", "lengths"),
    [
        ("pairs/qnli_dev.tsv", ["question", "sentence"], "qnli_dev"),
        ("single/imdb_train.tsv", ["text"], "imdb_train"),
        ("single/banking77_train.csv", ["text"], "banking77_train"),
    ],
)
def test_real_files_give_every_row_and_token(data, report, name, columns, lengths):
    expected = np.load(data / "token_lengths" / f"{lengths}.distilbert.npy")
    found = report(data / name, "--text", *columns, "--tokenizer", "distilbert/distilbert-base-uncased")
    assert (found["rows"], found["tokens"]) == (len(expected), expected.sum())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,"one, ""two"""\n2,"three\nfour five"\n'),
        ("a.csv", '\ufeffText,ID\r\n\r\n"one, two",1\r\n"three\r\nfour five",2\r\n,\r\n'),
        ("a.csv", 'id; TEXT \n1; "one; two"\n2; three four, five'),
        ("a.csv", 'text\n"one\ntwo"\nthree four five\n'),
        ("a.csv", "text\rone two\rthree four five\r"),
        ("a.tsv", 'id\ttext\n1\t"one two\n2\tthree "four" five\n'),
        ("a.tsv", 'id\ttext\n1\t"one\ttwo"\n2\t"three\nfour five"\n'),
        ("a.jsonl", '\ufeff{"Text": "one\u2028two"}\r\n\r\n{"Text": "three four five", "id": 2}'),
        ("a.json", '[\n{"text": "one two"},\n{"text": "three four five"}\n]'),
        ("a.txt", "one two\n\nthree four five\n"),
        ("a.txt", "2\n3\n"),
        ("a.txt", "2.000000000000000000e+00\n3.000000000000000000e+00\n"),
        ("a.txt", "length\n2\n3\n"),
        ("a.csv", ",length,count\n0,1,0\n1,2,1\n2,3,1\n"),
        ("a.json", "[2, 3]"),
        ("a.csv", "length,count\n1,0\n2,1\n3,1\n"),
        ("a.jsonl", '{"input_ids": [1, 1]}\n{"input_ids": [1, 1, 1]}\n'),
    ],
)
def test_files_as_people_have_them(tmp_path, report, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert report(tmp_path / name)["lengths"] == {"min": 2, "median": 2.5, "mean": 2.5, "max": 3}


@pytest.mark.parametrize(
    ("name", "content", "message", "flags"),
    [
        ("a.tsv", b'id\ttext\n1\t"one\n2\ttwo"\n', "read in two ways", ["--quoting", "none"]),
        ("a.csv", b'id,text\n1,"one\n2,two\n', "line 2 has a quote that is not closed", ["--quoting", "none"]),
        ("a.csv", b"My data\ntext\none\ntwo\n", "--skip-lines", ["--skip-lines", "1"]),
        ("a.csv", "text\ncafé\ntwo\n".encode("cp1252"), "--encoding", ["--encoding", "cp1252"]),
        ("a.csv", b"id,body\n1,one\n2,two\n", "--text", ["--text", "body"]),
        ("a.csv", b"id,text\n1,one, two\n", "line 2 has 3 fields", None),
        ("a.csv", b"id,text\n1,one\nid,text\n2,two\n", "line 3 repeats the header", None),
        ("a.csv", b"text,text\none,two\n", "2 columns called", None),
        ("a.jsonl", b'{"text": "one"}\n{"text": null}\n', "column 'text', line 2 is null", None),
        ("a.jsonl", b'{"text": "one"}\n{"text": "tw', "line 2 is not JSON", None),
        ("a.txt", b"2\n-3\n", "line 2 holds '-3'", None),
        ("a.txt", b"12, 80, 33\n", "not one a line", None),
        ("a.json", b'{"length": [5, 6]}', "not a length", None),
        ("a.csv", b"length,count,share\n1,5,0.5\n2,5,0.5\n", "histogram", ["--column", "length"]),
        ("a.csv", "text\na\nb\n".encode("utf-16-le"), "--encoding", ["--encoding", "utf-16-le"]),
        ("a.csv", b"", "no rows", None),
        ("a.json", b'{\n"text": "one"\n}\n{\n"text": "two"\n}', "one document or a row on each line", None),
        ("a.json", b"[ ]", "no rows", None),
        ("a.json", b"[2, 3", "line 1 is not JSON", None),
        ("a.json", b"[2,\n3 4]", "line 2 is not JSON", None),
        ("a.parquet", b"text", "a.parquet", None),
    ],
)
def test_unclear_files_get_a_message_whose_flag_helps(tmp_path, report, name, content, message, flags):
    (tmp_path / name).write_bytes(content)
    assert message in report(tmp_path / name)
    assert flags is None or report(tmp_path / name, *flags)["rows"] == 2


def test_binary_inputs_and_the_plot(tmp_path, report):
    columns = {"input_ids": [[n] * n for n in (2, 9, 4)]}
    fb.save(columns, tmp_path / "table")
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", [2, 9, 4])
    expected = fb.report([2, 9, 4], 2, max_length=5).to_dict() | {"unit": "tokens"}
    for name in ("table", "a.parquet", "a.npy"):
        assert (
            report(tmp_path / name, "--batch-size", 2, "--max-length", 5, "--plot", tmp_path / "plot.png") == expected
        )
    assert Image.open(tmp_path / "plot.png").width > 500


def test_arrow_files_with_repeated_names_or_no_columns_get_a_message(tmp_path, report):
    pyarrow.feather.write_feather(pa.table([["a"], ["b"]], names=["text", "text"]), tmp_path / "a.feather")
    assert "Rename one" in report(tmp_path / "a.feather")
    pyarrow.parquet.write_table(pa.table({}), tmp_path / "a.parquet")
    assert "no rows" in report(tmp_path / "a.parquet")


def test_the_default_demo_has_text_to_learn_from():
    texts, labels = standard_library_docstrings()
    assert len(set(texts)) == len(labels) > 1000
    assert len(set(labels)) > 5


def test_the_demo_shows_the_same_losses_on_fewer_tokens(tmp_path, capsys, caplog):
    lines = [f"{'good' if i % 2 else 'bad'},{'so ' * (i % 23)},{i % 2}" for i in range(300)]
    (tmp_path / "a.csv").write_text("\n".join(["a,b,Kind", *lines]))
    demo = ["demo", str(tmp_path / "a.csv"), "--text", "a", "b", "--label", "kind", "--max-length", "32"]
    assert main([*demo, "--epochs", "4", "--plot", str(tmp_path / "losses.png")]) == 0
    printed = capsys.readouterr().out
    padding, accuracy = np.array(re.findall(r"x +([\d.]+)% +([\d.]+)%", printed), float).T
    assert padding[0] > padding[1] > 2 * padding[3]
    assert padding[2] == 0
    assert accuracy.min() > 90 and accuracy[1] == accuracy[2]
    assert float(re.search(r"losses differ by (\S+) at most", printed)[1]) < 1e-4
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
    assert main([*demo, "--epochs", "1"]) == 0  # The log describes a plan's first epoch.
    counted = re.findall(r"x +([\d.]+)%", capsys.readouterr().out)[3]
    tokens = re.findall(r"in 9 steps, the model computed ([\d,]+) tokens for ([\d,]+)", caplog.text)
    (real, _), (computed, padded) = ([int(number.replace(",", "")) for number in line] for line in tokens)
    assert counted == f"{100 * (1 - real / computed):.1f}"
    assert f"batches, {1 - real / padded:.1%} now" in caplog.text
    assert main([*demo, "--plot", str(tmp_path / "absent" / "losses.png")]) == 1
    assert "--plot needs" in capsys.readouterr().err
    assert main(["demo", str(tmp_path / "a.csv"), "--text", "a"]) == 1
    assert "no column 'label'" in capsys.readouterr().err


def test_an_empty_text_is_a_row(tmp_path, report):
    (tmp_path / "a.csv").write_text('text\n"a, b"\n""\n\nbye\n')
    assert report(tmp_path / "a.csv")["rows"] == 3


def test_rows_that_were_padded_beforehand_are_counted_by_their_masks(tmp_path, capsys):
    lengths = list(range(5, 70))
    rows = [{"input_ids": [5] * 512, "attention_mask": [1] * n + [0] * (512 - n)} for n in lengths]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    main(["report", str(tmp_path / "rows.jsonl"), "--column", "input_ids", "--json"])
    for found in (json.loads(capsys.readouterr().out), *(fb.report(own).to_dict() for own in (rows, fb.Table(rows)))):
        assert found["tokens"] == sum(lengths)
        assert found["stored_padding"] == found["strategies"]["fixed"]["padding"] == 1 - sum(lengths) / (65 * 512)
        assert (
            found["strategies"]["uniform"]["tokens"] == fb.report(lengths).to_dict()["strategies"]["uniform"]["tokens"]
        )
    assert "92.8% of what is stored is padding" in repr(fb.report(rows))


def test_the_report_counts_every_part(tmp_path):
    sizes = np.random.default_rng(0).integers(1, 90, (300, 2))
    report = fb.report(sizes, 8)
    tokens = sum(len(rows) * sizes[rows].max(axis=0).sum() for rows in fb.BatchSampler(sizes, 8))
    assert (report.to_dict()["tokens"], report.to_dict()["strategies"]["uniform"]["tokens"]) == (sizes.sum(), tokens)
    rows = [{"input_ids": [5] * a, "labels": [6] * b} for a, b in sizes]
    assert fb.report(rows, 8).to_dict() == report.to_dict()
    assert fb.report(sizes[:, 0] / 4, 8).to_dict()["lengths"]["max"] == sizes[:, 0].max() / 4
    report.plot(tmp_path / "parts.png")
    assert (tmp_path / "parts.png").stat().st_size


@pytest.mark.parametrize("damage", [(b"(3,)", b"((3,"), (b"'<i8'", b"(1,2)"), (b"{", b"\x00")])
def test_a_damaged_array_header_names_its_file(tmp_path, report, damage):
    np.save(path := tmp_path / "a.npy", [2, 9, 4])
    path.write_bytes(path.read_bytes().replace(*damage))
    assert "a.npy" in report(path)
