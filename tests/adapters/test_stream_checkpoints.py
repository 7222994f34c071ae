import pytest
import stream_runs as runs
import torch
from processes import run_on_two_ranks
from toys import Recorder, Stream, named_rows
from trainer_runs import TASKS, VERSION_5, task_rows, trainer_of

import fastbatch as fb


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    if not VERSION_5:
        pytest.skip("transformers 4 cannot resume on two CPU ranks")
    return run_on_two_ranks("stream_runs.py", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(("source", "workers"), runs.CASES)
@pytest.mark.slow
def test_a_run_that_is_stopped_at_any_step_ends_with_the_same_batches_and_weights(results_of, source, workers):
    for (batches, weights), resumed in results_of(runs.resumed, source, workers):
        assert sum(token > 0 for _, batch in batches for line in batch for token in line) > 250
        for step, (rest, resumed_weights) in enumerate(resumed, 1):
            assert rest == [own for own in batches if own[0] >= step]
            assert torch.equal(resumed_weights, weights)


def test_a_short_stream_resumes_in_a_later_pass(tmp_path):
    def seen(checkpoint=None):
        rows = fb.BatchStream(named_rows(10), fb.Collator(pad_token_id=0), 2)
        trainer = trainer_of(tmp_path, Recorder(), rows, max_steps=14, save_strategy="steps", save_steps=7)
        trainer.model.forward = lambda unused=None, **inputs: Recorder.forward(trainer.model, **inputs)
        fb.attach(trainer)
        trainer.train(checkpoint)
        assert not trainer.args.ignore_data_skip
        return trainer.model.seen

    assert seen()[7:] == seen(str(tmp_path / "checkpoint-7"))


def test_other_workers_are_refused_unless_the_epoch_starts_anew(tmp_path):
    runs.stream_trainer(tmp_path, "shards", 0, save_strategy="steps", save_steps=5).train()
    with pytest.raises(ValueError, match=r"with 1 workers each.*ignore_data_skip"):
        runs.stream_trainer(tmp_path, "shards", 2).train(str(tmp_path / "checkpoint-5"))
    anew = runs.stream_trainer(tmp_path, "shards", 2, ignore_data_skip=True)
    assert anew.train(str(tmp_path / "checkpoint-5")).global_step == runs.STEPS


@pytest.mark.parametrize("padding", [{}, {"padding": "max_length", "max_length": 64}], ids=str)
def test_a_checkpoint_of_the_trainers_own_batches_is_not_taken_for_the_first_releases(tmp_path, padding):
    def make(**arguments):
        rows, collator = Stream(task_rows("classification", 40)), fb.Collator(pad_token_id=0, **padding)
        return trainer_of(tmp_path, TASKS["classification"](), rows, collator, max_steps=6, **arguments)

    make(save_strategy="steps", save_steps=3).train()
    fb.attach(grouped := make(), strategy="uniform")
    with pytest.raises(ValueError, match=r"not saved on these batches of the stream.*with no option"):
        grouped.train(str(tmp_path / "checkpoint-3"))
    fb.attach(anew := make(ignore_data_skip=True), strategy="uniform")
    assert anew.train(str(tmp_path / "checkpoint-3")).global_step == 6
