"""Trainer's less usual arguments: each is right, or is refused with a remedy."""

from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
import transformers
from toys import Recorder, named_rows, names_in
from trainer_runs import VERSION_5, task_rows, tiny, trainer_of

import fastbatch as fb
from fastbatch.adapters.planned import steps

ROWS = named_rows(30)
UNIFORM = {"strategy": "uniform"}
SPLIT = {"strategy": "split", "micro_batches": 3}


@pytest.mark.parametrize(
    ("version", "offload", "options", "refused"),
    [
        ("0.18.9", "cpu", SPLIT, True),
        ("0.19.0", "cpu", SPLIT, False),
        ("0.18.9", "none", SPLIT, False),
        ("0.18.9", "cpu", UNIFORM, False),
    ],
)
def test_an_old_deepspeed_that_offloads_cannot_split(tmp_path, monkeypatch, version, offload, options, refused):
    trainer = trainer_of(tmp_path, Recorder(), ROWS)
    plugin = SimpleNamespace(deepspeed_config={"zero_optimization": {"offload_optimizer": {"device": offload}}})
    monkeypatch.setattr(type(trainer.accelerator.state), "deepspeed_plugin", plugin)
    monkeypatch.setattr(metadata, "version", lambda _: version)
    trainer.is_deepspeed_enabled = True
    if refused:
        with pytest.raises(ValueError, match=r'DeepSpeed before 0\.19.*"unpadded"'):
            fb.attach(trainer, **options)
    else:
        fb.attach(trainer, **options)
    assert ("training_step" in vars(trainer)) != refused


def test_dataparallel_takes_no_flat_line(tmp_path):
    model = tiny("ForCausalLM", "llama")
    flat, lines = (trainer_of(tmp_path, model, task_rows("packed"), fb.PackingCollator(capacity=n)) for n in (None, 64))
    flat.args._n_gpu = lines.args._n_gpu = 2
    fb.attach(lines)
    with pytest.raises(ValueError, match=r"DataParallel.*torchrun"):
        fb.attach(flat)


@pytest.mark.parametrize("options", [{}, UNIFORM], ids=str)
def test_xla_is_refused(tmp_path, monkeypatch, options):
    trainer = trainer_of(tmp_path, Recorder(), ROWS)
    monkeypatch.setattr(type(trainer.args), "device", torch.device("xla"))
    with pytest.raises(ValueError, match=r"XLA.*Collator alone"):
        fb.attach(trainer, **options)


@pytest.mark.parametrize("options", [{}, UNIFORM], ids=str)
@pytest.mark.parametrize("size", ["cp_size", "sp_size"])
def test_context_and_sequence_parallelism_are_refused(tmp_path, monkeypatch, size, options):
    trainer, parallelism = (
        trainer_of(tmp_path, Recorder(), ROWS),
        SimpleNamespace(non_data_parallel_size=2, **{size: 2}),
    )
    monkeypatch.setattr(type(trainer.accelerator), "parallelism_config", parallelism, raising=False)
    with pytest.raises(ValueError, match=r"parallelism.*Collator alone"):
        fb.attach(trainer, **options)


@pytest.mark.parametrize("optimizer", ["galore_adamw_layerwise", "apollo_adamw_layerwise", "lomo", "adalomo"])
def test_an_optimizer_that_steps_in_the_backward_pass_cannot_split(tmp_path, optimizer):
    trainer = trainer_of(tmp_path, Recorder(), ROWS, optim=optimizer)
    fb.attach(trainer, strategy="uniform")
    with pytest.raises(ValueError, match=f'{optimizer}.*"unpadded"'):
        fb.attach(trainer, strategy="split")


@pytest.mark.parametrize("options", [UNIFORM, SPLIT, {"max_tokens": 60}], ids=str)
def test_a_callback_gets_whole_batches_and_its_pass_changes_nothing(tmp_path, options):
    class Reads(transformers.TrainerCallback):
        def on_train_begin(self, *_, train_dataloader, **__):
            assert sorted(row for batch in train_dataloader for row in names_in(batch)) == list(range(30))

        on_epoch_begin = on_step_end = on_train_begin

    def seen(*callbacks):
        trainer = trainer_of(tmp_path, Recorder(), ROWS, extras={"callbacks": list(callbacks)})
        fb.attach(trainer, **options)
        trainer.train()
        assert all(trainer.model(**batch)["loss"] > 0 for batch in trainer.get_train_dataloader())
        return trainer.model.seen[:16]

    assert seen(Reads()) == seen()


def test_loaders_move_their_batches_to_the_trainers_device(tmp_path, monkeypatch):
    trainer = trainer_of(tmp_path, Recorder(), ROWS, accelerator_config={"non_blocking": True})
    monkeypatch.setattr(type(trainer.args), "device", torch.device("meta"))
    fb.attach(trainer, strategy="uniform")
    for loader in (
        trainer.get_train_dataloader(),
        trainer.get_eval_dataloader(ROWS),
        trainer.get_test_dataloader(ROWS),
    ):
        assert all(batch["input_ids"].is_meta for batch in loader)
    asked = []
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, **options: asked.append(options))
    steps.to_trainers_device(trainer, {"input_ids": torch.ones(1)})
    assert asked == [{"non_blocking": True}]


def test_evaluation_reads_no_loss_until_its_end(tmp_path, monkeypatch):
    trainer, reads, tolist = trainer_of(tmp_path, Recorder(), None), [], torch.Tensor.tolist

    def counted(tensor):
        reads.extend([len(trainer.model.seen)] * tensor.is_floating_point())
        return tolist(tensor)

    fb.attach(trainer, strategy="uniform")
    monkeypatch.setattr(torch.Tensor, "tolist", counted)
    trainer.evaluate(ROWS)
    assert set(reads) == {15}


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize(("capacity", "options"), [(64, {}), (None, {}), (None, SPLIT)], ids=str)
def test_the_real_tokens_of_packed_batches_are_counted(tmp_path, family, capacity, options):
    model, rows = tiny("ForMaskedLM" if family == "bert" else "ForCausalLM", family), task_rows("packed")
    arguments = {"include_num_input_tokens_seen": "non_padding", "num_train_epochs": 1, "learning_rate": 0.01}
    trainer = trainer_of(tmp_path, model, rows, fb.PackingCollator(capacity=capacity), **arguments)
    fb.attach(trainer, **options)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == fb.lengths_of(rows).sum()


@pytest.mark.skipif(VERSION_5, reason="transformers 5 has no include_tokens_per_second")
def test_tokens_a_second_under_split(tmp_path):
    trainer = trainer_of(tmp_path, Recorder(), ROWS, include_tokens_per_second=True)
    fb.attach(trainer, **SPLIT)
    assert trainer.train().metrics["train_tokens_per_second"] > 0


class Cramped(Recorder):
    def forward(self, input_ids, attention_mask, labels=None):
        if self.training and input_ids.numel() > 70:
            raise RuntimeError("CUDA out of memory.")
        return super().forward(input_ids, attention_mask, labels)


@pytest.mark.filterwarnings("ignore:fastbatch")
def test_a_search_for_the_batch_size_shrinks_the_budget(tmp_path):
    def trainer():
        return trainer_of(tmp_path, Cramped(), ROWS, auto_find_batch_size=True, per_device_train_batch_size=8)

    fb.attach(searching := trainer(), max_tokens=160)
    searching.train()
    assert sorted(row for batch in searching.model.seen for row in batch) == sorted([*range(30)] * 2)
    fb.attach(searching := trainer(), fb.BatchSampler(fb.lengths_of(ROWS), max_tokens=160))
    with pytest.raises(ValueError, match="cannot shrink a sampler"):
        searching.train()


def test_an_unlisted_family_is_not_taken_to_leak_after_a_retry_in_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")  # transformers 4 would leave it set for later tests.
    model, calls = tiny("ForCausalLM", "smollm3", hidden_size=64), []
    arguments = {"auto_find_batch_size": True, "bf16": True, "learning_rate": 0.01}
    trainer = trainer_of(tmp_path, model, task_rows("packed"), fb.PackingCollator(capacity=48), **arguments)
    fb.attach(trainer)

    def fails_once(module, _):
        calls.append(module.training)
        if calls.count(True) == 1 and module.training:
            raise RuntimeError("CUDA out of memory.")

    model.model.register_forward_pre_hook(fails_once)
    assert trainer.train().global_step > 1
