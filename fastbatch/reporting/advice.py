"""What to tell a user, for the log, `compare` and `report`.

A message names the cause and the one setting to change, as it is typed, and only if that would help. Otherwise it says
that nothing would.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fastbatch._core.arguments import Array
from fastbatch.planning.batches import BatchSpec
from fastbatch.planning.cost import Padded

# A smaller share of the tokens or of the passes is not worth a line of code.
LEAST_GAIN = 0.05
FORCE = "force=True"
IF_IT_IGNORES_PADDING = f"If it ignores the padding, pass {FORCE} to fb.attach or fb.unpad"
PAD_ON_THE_RIGHT = 'Pad on the right, by padding_side="right"'
NO_PADDING = "by their attention masks, these batches have no padding to save, so nothing would help"
NO_MASKS = 'these batches have no attention_mask to show their padding. strategy="uniform" would lessen any'
_OF_FORCING = "a large distance from stock shows that forcing is unsafe, and a small one proves nothing."
# Times that are closer than this ratio may differ by chance.
_CLEARLY_FASTER = 1.1
_OF_UNPAD = "method", "keep_logits", "share_prefixes"


def helps(before: float, after: float) -> bool:
    return after < (1 - LEAST_GAIN) * before


def attach_line(options: Mapping[str, object]) -> str:
    return f"fb.attach(trainer{_as_typed(options)})"


def _as_typed(options: Mapping[str, object]) -> str:
    return "".join(f", {name}={value!r}".replace("'", '"') for name, value in options.items())


def wrong_object(function: str, wanted: str, given: object) -> TypeError:
    """Makes the error for an object that a function does not take, with the call that serves it."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(given).__mro__}
    name, call = type(given).__name__, "For a loop of your own, call fb.unpad(model), or see fb.Loader"
    if ("transformers", "Trainer") in kinds:
        call = "Call fb.attach(trainer), which logs what it saves"
    elif ("transformers", "Pipeline") in kinds:
        call = "Call fb.unpad(pipeline.model)"
    elif not kinds.isdisjoint({("lightning", "Trainer"), ("pytorch_lightning", "Trainer")}):
        name, call = f"Lightning's {name}", "Call fb.unpad(model) on the transformers model in your LightningModule"
    elif ("torch", "Module") in kinds:
        call = "Pass it the model's trainer, or else call fb.unpad(model)"
    return TypeError(f"{function} takes {wanted}, not {name}. {call}.")


def refuse_options_of_unpad(options: Mapping[str, object]) -> None:
    if given := {name: value for name, value in options.items() if name in _OF_UNPAD}:
        call = f"fb.unpad(trainer.model{_as_typed(given)})"
        raise TypeError(f"attach has no option {next(iter(given))!r}. Call {call} first, whose options attach keeps.")


def for_answers(name: str, method: str) -> str:
    """Says what unpadding by this method does to a head for question answering."""
    if method == "auto":
        return (
            f'{name} keeps its padding, because its softmax reads padded places. fb.unpad(model, method="flat") or '
            '"groups" leaves them out, which changes the loss to what each row has alone.'
        )
    return (
        f"{name} now leaves padded places out of its softmax. Each row has the loss that it has alone, "
        "which is lower than the stock model's on a padded batch."
    )


def without_noise(backbone: Any, rates: Iterable[tuple[Any, str]]) -> str:
    """Names the settings that turn off these rates, each of which is a module of the backbone and its attribute."""
    paths, config = {module: path for path, module in backbone.named_modules()}, vars(backbone.config)
    of_layers = [field for field in config if "drop" in field and not field.startswith(("summary", "classifier"))]
    settings = []
    for module, name in rates:
        parent = paths[module].split(".")[-2:][0]
        if name == "neftune_noise_alpha":
            settings.append(f"{name}=None")
        elif parent.endswith("_dropout"):  # PEFT has a layer for each adapter under the setting's name.
            settings.append(f"{parent}=0.0")
        else:
            fields = [name] if name in config else [x for x in of_layers if config[x] == vars(module)[name]]
            settings += [f"{field}=0.0" for field in fields or [f"{type(module).__name__}.{name}"]]
    return f"noise must be drawn for each row. To save them, set {' and '.join(dict.fromkeys(settings))}"


def for_padded_batches(
    batches: list[tuple[Array, int]], size: int, padding: Padded, obstacle: str | None, has_stored_padding: bool
) -> str:
    """Says what would help a model that keeps its padding.

    A batch is its lengths as (rows, parts), and its padded size. `padding` is the collator's. `obstacle` says why
    the rows cannot be grouped by length, and is empty if they already are.
    """
    lengths, padded = np.concatenate([rows for rows, _ in batches]), sum(places for _, places in batches)
    if not helps(padded, lengths.sum()):
        return NO_PADDING
    offsets, plan = np.cumsum([0, *(len(rows) for rows, _ in batches)]), BatchSpec(size).planner(lengths).plan(0)
    trimmed = padding.unfixed.of_batches(lengths, offsets).sum()
    grouped = padding.unfixed.of_batches(lengths[plan.indices], plan.offsets).sum()
    trimming = "tokenizing with padding=False, for data_collator=fb.Collator(tokenizer),"
    if padding.fixed:
        trimming = 'padding="longest" in the collator'
    if helps(padded, trimmed):
        return f"batches are wider than their longest rows: {trimming} would save {1 - trimmed / padded:.0%}"
    if obstacle is not None:
        return obstacle and f"nothing else would help, since {obstacle}"
    if not helps(padded, grouped):
        return f"on these {len(lengths):,} rows, nothing would help: other batches would have as much padding"
    # Rows that were padded beforehand all look equally long to a plan.
    first = f"{trimming} and then " if padding.fixed or has_stored_padding else ""
    return f'on these {len(lengths):,} rows, {first}strategy="uniform" would save {1 - grouped / padded:.0%}'


def for_report(strategies: Mapping[str, Mapping[str, Any]], step_tokens: int | None) -> tuple[str | None, str]:
    """Gives the line to type, if any would help, and the words before it. A whole step fits in `step_tokens`."""
    before, after = strategies["random"], strategies.get("unpadded", strategies["uniform"])
    if helps(before["tokens"], after["tokens"]) or helps(before["passes"], after["passes"]):
        return after["code"], f"To go from {_work(before)} to {_work(after)}, add:"
    if step_tokens and "unpadded" in strategies and before["passes"] > 1:
        code = attach_line({"pass_tokens": step_tokens})
        return code, "There are next to no tokens to save. If memory allows, this makes one pass of each step:"
    return None, "Nothing would help: your batches have next to no padding, and no prefix was found to repeat."


def _work(figures: Mapping[str, Any]) -> str:
    return f"{figures['tokens']:,} tokens in {counted(figures['passes'], 'pass')}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith(('s', 'ch')) else 's'}"


def fastest(rows: Mapping[str, Mapping[str, Any]]) -> tuple[str | None, str | None]:
    """Names `compare`'s fastest row, unless it is forced and unsafe, and the fastest with the stock gradient."""
    ran = [name for name, row in rows.items() if row["tokens_per_second"]]
    safe = [name for name in ran if FORCE not in rows[name]["code"] or rows[name]["stock_gradient"] is not False]
    ranked = sorted(safe, key=lambda name: rows[name]["tokens_per_second"], reverse=True)
    return next(iter(ranked), None), next((name for name in ranked if rows[name]["stock_gradient"]), None)


def for_race(rows: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Gives `compare`'s last lines."""
    first, keeping = fastest(rows)
    if first is None:
        return ["No strategy ran. Lower per_device_train_batch_size, and compare again."]
    lines = [f"{name}: {_OF_FORCING}" for name, row in rows.items() if FORCE in row["code"]]
    lines += _for_row(rows, "Fastest with the stock gradient", keeping, "stock") if keeping else []
    if first != keeping:
        gradient = "another gradient" if rows[first]["stock_gradient"] is False else "a gradient that may be another"
        lines += _for_row(rows, f"Fastest, with {gradient}", first, keeping)
    return lines


def _for_row(rows: Mapping[str, Mapping[str, Any]], title: str, name: str, rival: str | None) -> list[str]:
    lines = [f"{title}: {rows[name]['code'] or 'the stock trainer. Nothing here would help it.'}"]
    rival_speed = rows[rival]["tokens_per_second"] if rival and rival != name else None
    if rival_speed and rows[name]["tokens_per_second"] < _CLEARLY_FASTER * rival_speed:
        lines.append(f"  It is within a tenth of {rival}, which may be chance. Raise steps to be sure.")
    return lines
