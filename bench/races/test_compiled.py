"""Two epochs through Trainer under inductor. Each process has an empty cache, so the first pays for its graphs."""

from functools import partial

import pytest
import transformers
from races.models import bert, dolly_tokenizer, tokenized_set
from races.turns import TURNS, Job, runs_in_turns
from results import OURS

pytestmark = pytest.mark.timeout(2400)
# name: (whether it is unpadded, `dynamic`). With None, as under `torch_compile=True`, a size varies once it has.
CONTENDERS = {OURS: (True, False), "stock model, compiled": (False, None)}


def code_of(is_unpadded, dynamic, cache):
    lines = [f"import os; os.environ['TORCHINDUCTOR_CACHE_DIR'] = {str(cache)!r}"]
    lines += ["fb.attach(trainer)"] if is_unpadded else []
    return "; ".join([*lines, f"trainer.model.compile(dynamic={dynamic})"])


def test_bert_on_qnli(compared, note, tmp_path_factory):
    tokenizer = dolly_tokenizer()
    data, collator = (
        tokenized_set("QNLI", tokenizer).select(range(1600)),
        transformers.DataCollatorWithPadding(tokenizer),
    )
    job = Job(partial(bert, 8000, 2, layers=2, width=256), data, collator, 32, epochs=2)
    codes = {name: code_of(*way, tmp_path_factory.mktemp("inductor")) for name, way in CONTENDERS.items()}
    runs = runs_in_turns(job, codes)
    for name, run in runs.items():
        assert run.loss == pytest.approx(runs[OURS].loss, rel=1e-4)
        note("seconds of the first epoch, with the compiling", name, sum(run.seconds[: TURNS // 2]))
    compared("two steps of the second epoch", {name: run.seconds[TURNS // 2 :] for name, run in runs.items()})
