"""Files as people publish them: without a header, under a title, wrapped in JSON, and in workbooks."""

import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fastbatch.cli.main import main

TEXTS = ["one, two", 'three "four" five', "six seven, eight, nine"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
BY_ID = {f"q{row['id']}": row for row in ROWS}
TSV = "".join(f"a\t{text}\n" for text in TEXTS)
CSV = pd.DataFrame(ROWS).to_csv(index=False)


def is_whole(found):
    return not isinstance(found, str) and (found["rows"], found["tokens"]) == (3, 9)


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.tsv", TSV, "--text 2"),
        ("a.txt", TSV, "--text 2"),
        ("a.tsv", f"kind\tbody\n{TSV}", "--text 2 --header"),
        ("a.tsv", f"label\tbody\n{TSV}", "--text 2"),
        ("a.tsv", TSV.replace("a\t", "2\t"), "--text 2 --no-header"),
        ("a.tsv", f"Some rows\n\n{TSV}", "--text 2"),
        ("a.tsv", f"/a/folder\n{TSV}", "--text 2"),
        ("a.csv", '"one\ntwo",a\n"three four\tfive",b\nsix seven eight nine,c\n', "--text 1"),
        ("a.csv", '0,"one\ttwo"\n1,three four five\n0,six seven eight nine\n', "--text 2"),
        ("a.csv", "length,count\n3,3\n", "--column 1"),
        ("a.json", '{"input_ids": [[1, 2], [3, 4, 5], [6, 7, 8, 9]], "label": [0, 1, 0]}', ""),
        ("a.csv", CSV, "--text 2"),
        ("a.csv", CSV.partition("\n")[2], "--text 2"),
        ("a.csv", "a.wav,3\nb.wav,2\nc.wav,4\n", "--column 2"),
        ("a.csv", f"Reviews\n\n{CSV}", ""),
        ("a.csv", f"Reviews, of 2024, in full\r\n\r\n{CSV}", ""),
        ("a.csv", f"Reviews,\n,\n{CSV}", ""),
        ("a.csv", f"sep=,\n{CSV}", ""),
        ("a.csv", f'# Made by "us\n# on a Monday\n{CSV}', ""),
        ("a.jsonl", "\n".join(json.dumps([0, text]) for text in TEXTS), "--text 2"),
        ("a.json", json.dumps(TEXTS), ""),
        ("a.json", pd.DataFrame(ROWS).to_json(), ""),
        ("a.json", pd.DataFrame(ROWS).to_json(orient="index"), ""),
        ("a.json", pd.DataFrame(ROWS).to_json(orient="table"), ""),
        ("a.json", json.dumps({"id": [1, 2, 3], "text": TEXTS}), ""),
        ("a.json", json.dumps([*ROWS[:2], {"text": "a \ud83d b c", "score": float("nan")}]), ""),
    ],
)
def test_every_row_is_found(tmp_path, report, name, content, flags):
    (tmp_path / name).write_bytes(content.encode())
    assert is_whole(found := report(tmp_path / name, *flags.split())), found


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "document",
    [
        {"data": ROWS},
        {"version": 1, "count": 3, "about": {"text": "no row"}, "data": ROWS, "authors": [{"name": "A"}]},
        {"result": {"items": ROWS, "next": None}},
        {"messages": ROWS},
        {"length": 3, "text": "about this set", "data": ROWS},
        {"test": ROWS[:1], "train": ROWS},
        BY_ID,
        {"version": 1, "data": BY_ID},
        {key: row | {"spans": [{"text": "one"}]} for key, row in BY_ID.items()},
    ],
)
def test_rows_under_a_key_or_keyed_by_id(tmp_path, report, document, indent):
    (tmp_path / "a.json").write_text(json.dumps(document, indent=indent))
    assert is_whole(found := report(tmp_path / "a.json")), found


def test_many_rows_keyed_by_id_and_one_row_alone(tmp_path, report):
    (tmp_path / "a.json").write_text(json.dumps({str(n): {"body": "a b"} for n in range(9000)}))
    assert "{'body': 'a b'}" in report(tmp_path / "a.json")
    assert report(tmp_path / "a.json", "--text", "body")["rows"] == 9000
    (tmp_path / "a.json").write_text(json.dumps({"text": "a b", "spans": ROWS}, indent=1))
    assert report(tmp_path / "a.json")["rows"] == 1


@pytest.mark.parametrize(
    ("name", "content", "flags", "message", "remedy"),
    [
        ("a.json", json.dumps({"a": ROWS[:1], "b": ROWS}), "", "--key", "--key b"),
        ("a.tsv", TSV.replace("a\t", "2\t"), "--text 2", "--no-header", "--no-header"),
        ("a.tsv", f"0\t1\n{TSV}", "--text 1", "--header", "--header"),
        ("a.json", json.dumps({"lengths": [2, 3, 4]}), "", "--key", "--key lengths"),
        ("a.tsv", TSV, "", "by their numbers", "--text 2"),
        ("a.csv", "kind,body\n" + CSV.replace("id,text", "7,text"), "", "Say what to measure", "--skip-lines 1"),
    ],
)
def test_what_is_in_doubt_names_its_flag(tmp_path, report, name, content, flags, message, remedy):
    (tmp_path / name).write_text(content)
    assert message in report(tmp_path / name, *flags.split())
    assert is_whole(report(tmp_path / name, *flags.split(), *remedy.split()))


def test_workbooks(tmp_path, report):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    for name, rows in ("Rows", [["Reviews"], [], ["id", "Text"]]), ("Bare", []):
        sheet = book.create_sheet(name)
        for row in [*rows, *enumerate(TEXTS), [None, None]]:
            sheet.append(row)
    book.save(path := tmp_path / "a.xlsx")
    assert is_whole(report(path))
    assert is_whole(report(path, "--sheet", "Bare", "--text", 2))
    assert "one of ['Sheet', 'Rows', 'Bare']" in report(path, "--sheet", "Other")
    for name in ("a.xlsx", "a.xls", "a.ods"):
        (tmp_path / name).write_bytes(b"\xd0\xcf\x11\xe0")
        assert "workbook" in report(tmp_path / name)


def test_a_treebanks_rows_are_its_sentences(tmp_path, report):
    words = "1-2\tdel\t_\n1\tde\t_\n2\tel\t_\n2.1\tes\t_\n3\tmar\t_\n"
    (tmp_path / "a.conllu").write_text(f"# text = del mar\n{words}\n" * 3)
    assert is_whole(report(tmp_path / "a.conllu"))


def test_names_and_errors_are_printed_as_text(tmp_path, capsys, tokenizer_of):
    escape = "\x1b]0;title\x07\x9b2J\u202e"
    (folder := tmp_path / f"rows{escape}").mkdir()
    for split in ("train", "test"):
        (folder / f"{split}{escape}.jsonl").write_text(json.dumps({"messages": [{"role": escape, "content": "a"}]}))
    tokenizer_of("small gpt2").save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "tokenizer" / "chat_template.jinja").write_text("{{ raise_exception(messages[0].role) }}")
    assert main(["report", str(folder), "--plot", str(folder / "a.png")]) == 0
    assert main(["report", str(folder), "--tokenizer", str(tmp_path / "tokenizer")]) == 1
    assert main(["report", str(folder / "absent.csv")]) == 1
    with pytest.raises(SystemExit):
        main(["demo", "a.csv", escape])
    printed = "".join(capsys.readouterr())
    assert printed.count(r"\x1b]0;title\x07\x9b2J\u202e") >= 6
    assert not {"\x1b", "\x07", "\x9b", "\u202e"} & set(printed)


COLUMNS = {
    "qnli": "--text question sentence",
    "snli|kornli": "--text sentence1 sentence2",
    "dolly": "--text prompt output",
    "gsm8k_t": "--text question answer",
    "coco": "--column height",
    "im2latex": "--text formula",
    "commonvoice": "--column 2",
    "selqa": "--text query --answers documents",
}


@pytest.mark.parametrize("folder", ["", "more", "prefixes"])
def test_every_real_file_has_the_rows_that_its_readme_states(data, report, folder):
    table = [line.split("|") for line in (data / folder / "README.md").read_text("utf-8").splitlines()]
    files = [cells for cells in table if len(cells) > 3 and (data / folder / cells[1].strip(" `")).is_file()]
    stated = {}
    for cells in files:
        name, rows = cells[1].strip(" `"), cells[2 if folder == "prefixes" else 3]
        # A histogram's lines are not its rows.
        stated.setdefault(name, (cells[2].split(", ")[-1] if "histogram" in name else rows).split()[0])
    assert len(stated) >= 4
    for name, rows in stated.items():
        flags = next((given for keys, given in COLUMNS.items() if any(key in name for key in keys.split("|"))), "")
        found = report(data / folder / name, *flags.split())
        assert not isinstance(found, str) and f"{found['rows']:,}" == rows, (name, found)
    for path in (data / folder).glob("token_lengths/*.npy"):
        assert report(path)["rows"] == len(np.load(path))
