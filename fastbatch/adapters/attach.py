"""The one line that puts fastbatch into a trainer."""

from fastbatch._core.arguments import one_of, require_type, whole_number
from fastbatch.adapters.choice import Choice
from fastbatch.reporting.advice import refuse_options_of_unpad, wrong_object
from fastbatch.samplers.base import PlannedSampler, planner_of
from fastbatch.table.lengths import Measure, names_in


def attach(
    trainer: object,
    sampler: PlannedSampler | None = None,
    *,
    column: Measure = "input_ids",
    balance_ranks: bool = False,
    force: bool = False,
    pass_tokens: int | None = None,
    cuda_graphs: bool = False,
    loss_mean: str | None = None,
    **sampler_options: object,
) -> None:
    """Makes a `Trainer`, or a subclass, compute no padding. Its batches, losses and weights stay as they were.

    Where code that fastbatch does not know is inside a model, or gets an output for each place, the model keeps its
    padding and says so. `force=True` says that your own layers, hooks and losses ignore the padding.
    A step's micro-batches run in as few passes as fit. A pass holds at most `pass_tokens` tokens, by default as many
    as the largest padded micro-batch so far, and 0 keeps them apart. `cuda_graphs=True` replays short passes.

    `strategy="unpadded"` says the same. For other batches, pass one of our samplers, or options for `BatchSampler`
    (for an iterable dataset, `BatchStream`), such as `strategy="uniform"` or `max_tokens`. The batch size, seed and
    ranks are then the trainer's. `column` says what to measure in a row, as in `lengths_of`. `balance_ranks=True`
    unpads, and deals the rows of each random step so that all ranks get about as many tokens.
    On other batches, `loss_mean` says that your own loss is a mean over a batch's `"labels"` or its `"rows"`.
    """
    if not any(kind.__module__ == "transformers.trainer" for kind in type(trainer).__mro__):
        raise wrong_object("attach", "a transformers.Trainer", trainer)
    refuse_options_of_unpad(sampler_options)
    kinds = "a BatchSampler, PackingSampler or ShapeSampler"
    require_type(isinstance(sampler, PlannedSampler | None), "sampler", kinds, sampler)
    if sampler is not None and sampler_options:
        raise ValueError(f"Pass a sampler or options for one, not both: give {list(sampler_options)} to the sampler.")
    if not callable(column):
        names_in(column)
    one_of("force", force, True, False)
    one_of("cuda_graphs", cuda_graphs, True, False)
    one_of("loss_mean", loss_mean, None, "labels", "rows")
    pass_tokens = None if pass_tokens is None else whole_number("pass_tokens", pass_tokens, 0)
    if one_of("balance_ranks", balance_ranks, True, False):
        strategy = sampler_options.setdefault("strategy", "unpadded")
        if sampler is not None or strategy != "unpadded" or sampler_options.get("max_tokens") is not None:
            raise ValueError(
                "balance_ranks=True deals the rows of random steps. A sampler, a budget and the other strategies "
                "deal rows in their own way: leave out one of the two."
            )
    from fastbatch.adapters.trainer.attach import attach_to
    from fastbatch.adapters.trainer.upstream import Trainer

    assert isinstance(trainer, Trainer)
    planner = None if sampler is None else planner_of(sampler)
    choice = Choice(sampler_options, planner, column, balance_ranks, force, pass_tokens, cuda_graphs, loss_mean)
    attach_to(trainer, choice)
