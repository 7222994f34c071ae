"""What Windows and macOS need: workers that are spawned, named encodings, and no module that only Unix has."""

import ast
import multiprocessing
from pathlib import Path

import pytest
from toys import Recorder, Stream, named_rows
from trainer_runs import trainer_of

import fastbatch as fb

TREES = {path: ast.parse(path.read_text("utf-8")) for path in Path(fb.__file__).parent.rglob("*.py")}
ONLY_ON_UNIX = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios"}
# How many arguments by position come before the encoding.
BEFORE_ENCODING = {"read_text": 0, "write_text": 1, "TextIOWrapper": 1, "open": 3, "fdopen": 3}


def lacks_an_encoding(call):
    name = getattr(call.func, "attr", getattr(call.func, "id", None))
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if "encoding" in keywords or ast.unparse(call.func) in ("os.open", "Image.open"):
        return False
    if name in ("open", "fdopen"):
        modes = [getattr(given, "value", None) for given in (*call.args[:2], keywords.get("mode"))]
        if any(isinstance(mode, str) and "b" in mode and set(mode) <= set("rwxab+") for mode in modes):
            return False
    return len(call.args) <= BEFORE_ENCODING[name] if name in BEFORE_ENCODING else False


def nodes_of(*kinds):
    return [(path, node) for path, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kinds)]


def test_no_text_file_is_opened_without_an_encoding():
    assert [f"{path}:{call.lineno}" for path, call in nodes_of(ast.Call) if lacks_an_encoding(call)] == []


@pytest.mark.parametrize(
    "call", ["open(a)", "open('b.txt', 'w')", "a.open()", "a.read_text()", "a.write_text(b)", "io.TextIOWrapper(a)"]
)
def test_each_way_to_leave_the_encoding_out_is_seen(call):
    assert lacks_an_encoding(ast.parse(call, mode="eval").body)


def test_no_module_is_imported_that_windows_lacks():
    names = {alias.name for _, node in nodes_of(ast.Import) for alias in node.names}
    names |= {node.module for _, node in nodes_of(ast.ImportFrom)}
    assert "os" in names and not names & ONLY_ON_UNIX


@pytest.fixture
def spawning():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def test_a_spawned_worker_gives_the_same_masked_batches_of_a_saved_table(spawning, tmp_path):
    def batches(workers):
        collator = fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=99)
        loader = fb.Loader(fb.load(tmp_path / "données"), collator, max_tokens=60, num_workers=workers)
        return [(batch["input_ids"].tolist(), batch["labels"].tolist()) for batch in loader]

    fb.save([{"input_ids": row["input_ids"]} for row in named_rows(30)], tmp_path / "données")
    assert batches(1) == batches(0) != []


@pytest.mark.slow
@pytest.mark.parametrize(
    "hold, options",
    [(list, {"strategy": "split", "micro_batches": 2}), (Stream, {"max_tokens": 60})],
    ids=["plan", "stream"],
)
def test_a_trainer_has_the_same_batches_with_a_spawned_worker(spawning, tmp_path, hold, options):
    def seen(workers):
        model = Recorder()
        trainer = trainer_of(tmp_path, model, hold(named_rows(40)), max_steps=3, dataloader_num_workers=workers)
        fb.attach(trainer, **options)
        trainer.train()
        return model.seen

    assert seen(1) == seen(0) != []
