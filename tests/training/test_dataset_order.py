"""`Loader(shuffle=False)` has the batches of a plain DataLoader."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader
from toys import Recorder, named_rows, names_in

import fastbatch as fb

ROWS, COLLATOR = named_rows(21), fb.Collator(pad_token_id=0)


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"num_workers": 1}], ids=str)
def test_each_epoch_has_the_datasets_order(options):
    expected = [*map(names_in, DataLoader(ROWS, 4, collate_fn=COLLATOR, **options))]
    loader = fb.Loader(ROWS, COLLATOR, 4, shuffle=False, **options)
    assert [*map(names_in, loader)] == [*map(names_in, loader)] == expected


@pytest.mark.filterwarnings("ignore")
def test_lightning_predicts_in_that_order():
    class Module(lightning.LightningModule):
        def predict_step(self, batch):
            return model(batch["input_ids"], batch["attention_mask"])["logits"]

    model, trainer = Recorder(), lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    found = trainer.predict(Module(), fb.Loader(ROWS, COLLATOR, 4, shuffle=False))
    torch.testing.assert_close(found, trainer.predict(Module(), DataLoader(ROWS, 4, collate_fn=COLLATOR)))


def test_ranks_take_its_batches_in_turn():
    loaders = [fb.Loader(ROWS[:17], COLLATOR, 4, shuffle=False, rank=rank, world_size=2) for rank in range(2)]
    assert [row for step in zip(*loaders, strict=True) for batch in step for row in names_in(batch)] == [*range(17)]


def test_it_resumes_but_not_from_a_shuffled_state():
    loader, resumed = (fb.Loader(ROWS, COLLATOR, 4, shuffle=False) for _ in range(2))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert [row for batch in resumed for row in names_in(batch)] == [*range(4, 21)]
    with pytest.raises(ValueError, match="shuffle was None and is False"):
        resumed.load_state_dict(fb.Loader(ROWS, COLLATOR, 4, strategy="random").state_dict())


@pytest.mark.parametrize("options", [{"max_tokens": 99}, {"strategy": "sorted"}], ids=str)
def test_options_that_reorder_rows_are_refused(options):
    with pytest.raises(ValueError, match=r"fb\.apply"):
        fb.Loader(ROWS, COLLATOR, 4, shuffle=False, **options)
