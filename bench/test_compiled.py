"""Two epochs through Trainer under inductor. Each process has an empty cache, so the first pays for its graphs."""

from functools import partial

import pytest
import transformers
from models import bert, dolly_tokenizer, tokenized_set
from races import OURS, SECONDS
from turns import TURNS, Job, runs_in_turns

pytestmark = pytest.mark.timeout(2400)
# name: (whether it is unpadded, `dynamic`). With None, as under `torch_compile=True`, a size varies once it has.
CONTENDERS = {
    OURS: (True, False),
    "stock model, dynamic=False": (False, False),
    "stock model, dynamic=None": (False, None),
}


def code_of(is_unpadded, dynamic, cache):
    lines = [f"import os; os.environ['TORCHINDUCTOR_CACHE_DIR'] = {str(cache)!r}"]
    lines += ["fb.attach(trainer)"] if is_unpadded else []
    return "; ".join([*lines, f"trainer.model.compile(dynamic={dynamic})"])


def test_bert_on_qnli(note, tmp_path_factory):
    tokenizer, race = dolly_tokenizer(), "compiled BERT on QNLI, 32"
    collator = transformers.DataCollatorWithPadding(tokenizer)
    job = Job(partial(bert, 8000, 2, layers=2, width=256), tokenized_set("QNLI", tokenizer), collator, 32, epochs=2)
    codes = {name: code_of(*own, tmp_path_factory.mktemp("inductor")) for name, own in CONTENDERS.items()}
    runs = runs_in_turns(job, codes | {"stock model, not compiled": ""})
    for name, run in runs.items():
        assert run.loss == pytest.approx(runs[OURS].loss, rel=1e-4)
        note(race, f"seconds of the first epoch, {name}", sum(run.seconds[: TURNS // 2]))
        SECONDS[f"{race}, second epoch", name] = run.seconds[TURNS // 2 :]
