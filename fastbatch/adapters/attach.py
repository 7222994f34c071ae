"""The one line that puts fastbatch into a trainer."""

from importlib import import_module

from fastbatch.samplers.base import PlannedSampler
from fastbatch.table.lengths import Measure, names_in

# A trainer's class, or the package of one, and the module here whose `attach` serves it. The nearest base decides.
ADAPTERS = {
    "transformers.trainer.Trainer": "trainer.attach",
    "trl": "trl",
    "sentence_transformers": "sentence_transformers",
}


def attach(
    trainer: object, sampler: PlannedSampler | None = None, *, column: Measure = "input_ids", **sampler_options: object
) -> None:
    """Makes a `Trainer`, or a subclass, train and evaluate on batches of like length.

    Pass one of our samplers, or options for `BatchSampler` (for an iterable dataset, `BatchStream`). The
    batch size, seed and ranks are the trainer's. With `max_tokens` there is no batch size unless you pass one.
    `strategy="unpadded"` keeps random batches instead, and takes the padding out inside the model. It alone keeps
    the batches of a trainer that has its own sampler; any other strategy then warns, or is refused.

    It finds the parts of a row by itself: ids, a decoder's labels, choices, or what the collator makes of raw rows.
    `column` says what to measure instead, as in `lengths_of`.
    """
    bases = type(trainer).__mro__
    names = (name for kind in bases for name in (f"{kind.__module__}.{kind.__name__}", kind.__module__.split(".")[0]))
    adapter = next(filter(None, map(ADAPTERS.get, names)), None)
    if adapter is None or (adapter in ADAPTERS and not hasattr(trainer, "train_dataset")):
        raise TypeError(
            f"attach takes a transformers.Trainer, not {type(trainer).__name__}. For a loop, see fb.Loader."
        )
    if sampler is not None and not isinstance(sampler, PlannedSampler):
        raise TypeError(
            f"sampler must be a BatchSampler, PackingSampler or ShapeSampler, not {type(sampler).__name__}."
        )
    if sampler is not None and sampler_options:
        raise ValueError(f"Pass a sampler or options for one, not both: give {list(sampler_options)} to the sampler.")
    if not callable(column):
        names_in(column)
    import_module(f"fastbatch.adapters.{adapter}").attach(trainer, sampler, column, sampler_options)
