"""Lightning with `fb.Loader`. Under torchrun it also checks plain DDP and accelerate."""

import sys
from pathlib import Path

import lightning
import torch
from processes import end_rank
from toys import Recorder, named_rows, names_in

import fastbatch as fb

ROWS = named_rows(21)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Recorder()

    def training_step(self, batch):
        return self.model(batch["input_ids"], batch["attention_mask"], batch["labels"])["loss"]

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(folder, workers=0, devices=1, checkpoint=None, by_epoch=False):
    """The batches of three epochs, or of what is left of them."""
    when = {"save_on_train_epoch_end": True} if by_epoch else {"every_n_train_steps": 1}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, enable_version_counter=False, **when
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=3,
        logger=False,
        callbacks=[] if checkpoint else [saver],
        enable_checkpointing=not checkpoint,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module()
    loader = fb.Loader(fb.Table(ROWS), fb.Collator(pad_token_id=0), 4, num_workers=workers)
    trainer.fit(module, loader, ckpt_path=checkpoint)
    return module.model.seen


def with_accelerate(rank, rows, world_size):
    from accelerate import Accelerator

    sampler = fb.BatchSampler([1] * rows, 1, rank=rank % world_size, world_size=world_size)
    loader = torch.utils.data.DataLoader(ROWS, batch_sampler=sampler, collate_fn=fb.Collator(pad_token_id=0))
    try:
        return [row for batch in Accelerator(cpu=True).prepare(loader) for row in names_in(batch)]
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = {"unbroken": fit(folder, devices=2), "resumed": fit(folder, devices=2, checkpoint=folder / "step=4.ckpt")}
    rank = torch.distributed.get_rank()
    results |= {
        "even": with_accelerate(rank, 8, 1),
        "odd": with_accelerate(rank, 7, 1),
        "twice": with_accelerate(rank, 8, 2),
    }
    masker = fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=9)
    results["masks"] = masker([{"input_ids": [5] * 200}])["labels"].tolist()
    end_rank(folder, results)
