"""`fastbatch report` on one data set in every form that people keep it in."""

import csv
import gzip
import json
import os

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import transformers

import fastbatch as fb
from fastbatch.cli.main import main
from fastbatch.cli.reading import blocks, files, json_files
from fastbatch.reporting import tally

TEMPLATE = "{% for m in messages %}<{{ m.role }}{{ ' named' if 'name' in m }}> {{ m.content }}\n{% endfor %}"


def row_of(number):
    asked, answer = f'Say "{number}",\nplease' + " now" * (number % 7), "là " * (number % 23) + "end"
    messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    messages[0] |= {"name": "A"} if number == 3 else {}
    return {"prompt": asked, "completion": answer, "messages": messages}


ROWS = [*map(row_of, range(150))]
WORDS = [len(f"{row['prompt']} {row['completion']}".split()) for row in ROWS]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for module in (blocks, files, json_files):
        monkeypatch.setattr(module, "BLOCK_BYTES", 1000)


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """The arguments for each."""
    folder, lines = tmp_path_factory.mktemp("forms"), [json.dumps(row).encode() + b"\n" for row in ROWS]
    table, dataset = pa.Table.from_pylist(ROWS), datasets.Dataset.from_list(ROWS)
    for name in ("shards", "repository/data", "lines"):
        (folder / name).mkdir(parents=True)
    (folder / "a.jsonl").write_bytes(b"".join(lines))
    (folder / "a.json").write_text(json.dumps(ROWS, indent=1))
    (folder / "a.JSON.GZ").write_bytes(gzip.compress(json.dumps(ROWS).encode()))
    (folder / "joined.jsonl.gz").write_bytes(b"".join(map(gzip.compress, lines)))
    with pa.output_stream(folder / "a.jsonl.zst") as file:
        file.write(b"".join(lines))
    with gzip.open(folder / "a.csv.gz", "wt", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([ROWS[0], *([*[*r.values()][:2], json.dumps(r["messages"])] for r in ROWS)])
    for number, (start, end) in enumerate([(0, 40), (40, 40), (40, 150)]):
        pyarrow.parquet.write_table(table[start:end], folder / f"shards/part-{number}.parquet", row_group_size=30)
        (folder / f"lines/{number}.jsonl").write_bytes(b"".join(lines[start:end]))
    (folder / "shards/_SUCCESS").touch()
    for split, rows in (("train", table), ("test", table[:9])):
        pyarrow.parquet.write_table(rows, folder / f"repository/data/{split}-00000-of-00001.parquet")
    pyarrow.feather.write_feather(table, folder / "a.feather")
    dataset.save_to_disk(folder / "saved", num_shards=2)
    datasets.load_from_disk(folder / "saved").map(dict)  # It leaves a cache there.
    datasets.DatasetDict(test=dataset.select([0]), train=dataset).save_to_disk(folder / "splits")
    fb.save(table, folder / "table")
    return {path.name: [path] for path in folder.iterdir()} | {"several": sorted((folder / "lines").iterdir())}


@pytest.fixture(scope="module")
def chat_tokenizer(tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return tokenizer, folder


def by_lengths(figures):
    """These rows share prefixes, which lengths alone do not show, and `attach` computes once."""
    return figures | {"strategies": figures["strategies"] | {"unpadded": None}}


@pytest.mark.parametrize("flags", [[], ["--text", "messages"], ["--text", "prompt", "completion"]], ids=str)
def test_every_form_gives_the_same_rows(forms, report, flags):
    expected = report(*forms["a.jsonl"], *flags)
    assert by_lengths(expected) == by_lengths(fb.report(WORDS).to_dict() | {"unit": "words"})
    assert len(forms) == 14
    assert {name: found for name, paths in forms.items() if (found := report(*paths, *flags)) != expected} == {}


def test_chats_go_through_the_template(forms, report, chat_tokenizer, tmp_path):
    tokenizer, folder = chat_tokenizer
    lengths = [len(tokenizer.apply_chat_template(row["messages"], return_dict=False)) for row in ROWS]
    expected = fb.report(lengths).to_dict() | {"unit": "tokens"}
    halves = [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in ROWS]
    (tmp_path / "halves.json").write_text(json.dumps(halves))
    for path in (*forms["a.jsonl"], *forms["shards"], tmp_path / "halves.json"):
        assert by_lengths(report(path, "--tokenizer", folder)) == by_lengths(expected)
    assert "no chat template" in report(*forms["a.jsonl"], "--tokenizer", "openai-community/gpt2")


def test_chats_in_other_shapes(tmp_path, report):
    shapes = [
        [{"from": "human", "value": "one two"}, {"from": "gpt", "value": "three"}],
        [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "one two three"}]}],
        [{"role": "user", "content": "one two three"}, {"role": "assistant", "content": None, "tool_calls": []}],
    ]
    for last, outcome in (
        (shapes[0], None),
        ([{"role": "user", "content": None}], "line 4"),
        (str(shapes[0]), "no chat"),
    ):
        (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"conversations": own}) for own in (*shapes, last)))
        found = report(tmp_path / "a.jsonl")
        assert outcome in found if outcome else (found["rows"], found["tokens"]) == (4, 12)


def test_several_parts_of_a_row(forms, report, tmp_path):
    sizes = np.array([[len(row[name].split()) for name in ("prompt", "completion")] for row in ROWS])
    expected = fb.report(sizes).to_dict()
    assert report(*forms["shards"], "--text", "prompt", "completion", "--apart") == expected | {"unit": "words"}
    pyarrow.parquet.write_table(
        pa.table({"input_ids": [[5] * n for n in sizes[:, 0]], "labels": [[6] * n for n in sizes[:, 1]]}),
        tmp_path / "a.parquet",
    )
    for flags in ([], ["--column", "input_ids", "--column", "labels", "--apart"]):
        assert report(tmp_path / "a.parquet", *flags) == expected | {"unit": "tokens"}


def test_unpadding_computes_only_real_tokens_in_the_random_batches():
    strategies = fb.report(WORDS).to_dict()["strategies"]
    found = [strategies["unpadded"][name] for name in ("tokens", "padding", "batches")]
    assert found == [sum(WORDS), 0, strategies["random"]["batches"]]


def test_past_the_limit_totals_stay_exact_and_plans_are_of_a_sample(tmp_path, report, monkeypatch):
    lengths = np.random.default_rng(0).integers(1, 300, 160_000)
    np.save(tmp_path / "a.npy", lengths)
    (tmp_path / "a.txt").write_text("\n".join(map(str, lengths)))
    exact = report(tmp_path / "a.npy", "--max-length", 200)
    monkeypatch.setattr(tally, "MOST_PLANNED_ROWS", 50_000)
    monkeypatch.setattr(files, "_NUMBERS_AT_ONCE", 4096)
    found = report(tmp_path / "a.npy", "--max-length", 200)
    assert found == report(tmp_path / "a.txt", "--max-length", 200)
    assert 25_000 < found.pop("planned_rows") <= 50_000
    for name, own in found.pop("strategies").items():
        for figure in ("batches", "padding", "tokens"):
            assert own[figure] == pytest.approx(exact["strategies"][name][figure], rel=0.02, abs=0.005)
    assert found.items() < exact.items()


def test_files_that_are_left_out_are_named(forms, capsys):
    main(["report", str(*forms["repository"])])
    assert "not 1 others, such as data/test-00000" in capsys.readouterr().err


def test_a_fault_far_into_a_file_has_its_place(tmp_path, report):
    lines = [json.dumps(row) for row in ROWS]
    for name, content, message in (
        ("a.jsonl", "\n".join([*lines, '{"messages": null}']).encode(), "line 151 is null"),
        ("a.json", ("[" + ",\n".join([*lines, "{"]) + "]").encode(), "line 151 is not JSON"),
        ("b.json", ("[" + ",\n".join(lines) + "]\n[]").encode(), "line 151 is not JSON"),
        ("a.jsonl.gz", gzip.compress("\n".join(lines).encode())[:-99], "a.jsonl.gz: Truncated"),
    ):
        (tmp_path / name).write_bytes(content)
        assert message in report(tmp_path / name)
    (tmp_path / "empty").mkdir()
    assert "no data file" in report(tmp_path / "empty")


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path, report):
    os.mkfifo(pipe := tmp_path / "a.csv")
    assert "save its rows to a file" in report(pipe)


@pytest.mark.parametrize(
    "names",
    [
        ["training.jsonl", "validation.jsonl"],
        ["train-test-split/train.jsonl", "train-test-split/test.jsonl"],
        ["part-0.jsonl", "test.csv", "state.json", "dataset_info.json"],
        ["c4-train.0.json", "stats.csv", "saved/cache-0a1b.arrow"],
        ["d.parquet.jsonl", "notes.txt"],
    ],
    ids=str,
)
def test_only_a_folders_training_rows_are_counted(tmp_path, report, names):
    for number, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"text": "a b"}\n' * (3 if number else 10))
    assert report(tmp_path)["rows"] == 10


def test_a_text_that_begins_like_a_chat_is_text_and_the_last_column_named_counts(tmp_path, report):
    (tmp_path / "a.txt").write_text("a b\n" * 4096 + '[{"content": "x"}] is it\n')
    assert report(tmp_path / "a.txt")["tokens"] == 2 * 4096 + 4
    (tmp_path / "a.csv").write_text("a,b\n1,5\n")
    assert report(tmp_path / "a.csv", "--column", "a", "--column", "b")["tokens"] == 5
