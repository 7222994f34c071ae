"""The one check, on the user's own model and made-up rows, of any way to run rows together: flat, grouped or packed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fastbatch.models.known import upstream
from fastbatch.models.known.call import Arguments, Call, Forward
from fastbatch.models.known.kinds import layer_stack, rounding_of, token_embeddings
from fastbatch.models.layout.line import Tree, tree_of
from fastbatch.models.patching.scratch import own_graph

# Runs padded rows, and gives their named outputs in padded shapes. The first has an entry for each token.
Run = Callable[[Call], list[tuple[str, torch.Tensor]]]
# What reaches the first layer has gathered next to no rounding, so that an error in it shows in any dtype.
FIRST_LAYER = "the first layer's input"
_LEAST_TOLERANCE = 2e-4
# Roundings that a row's outputs may differ by, on average. Leaks are found exactly, not by this.
_ROUNDINGS = 16
_WIDTH = 40
# The share of the width that each row has, and whether it is padded on the left. The last two share a group.
_ROWS = ((1, False), (0.55, True), (0.2, False), (0.13, True))
# The row that begins as the first does.
_BRANCH = 2
_FIRST_WORD, _MARKERS = 5, 3


class Check:
    """Holds runs of a scratch model against `reference`, on the made-up rows of `probe`. "" means nothing is wrong."""

    def __init__(self, model: nn.Module, probe: Call, reference: Run) -> None:
        self._model, self._probe, self.real, device = model, probe, probe.mask.ne(0), probe.inputs.device
        # Also inside the model, as accelerate turns autocast on only within `forward`.
        roundings = [rounding_of(model, device)]
        inner = next((part for part in model.modules() if list(part.parameters(recurse=False))), model)
        with inner.register_forward_pre_hook(lambda *_: roundings.append(rounding_of(model, device))):
            self._expected = reference(probe)
        self._rounding = max(roundings)

    def difference(self, run: Run) -> str:
        output = run(self._probe)
        if [(name, x.shape, x.dtype) for name, x in output] != [(name, x.shape, x.dtype) for name, x in self._expected]:
            return "its outputs have other shapes"
        for (name, a), (_, b) in zip(output, self._expected, strict=True):
            error = _error_by_row(a, b, self.real.to(b.device))
            if not error <= max(_LEAST_TOLERANCE, self._rounding * (1 if name == FIRST_LAYER else _ROUNDINGS)):
                return f"its outputs at real tokens change by {error:.2%}"
        return ""

    def leak(self, run: Run, by_mask: bool = False, poisoned: torch.Tensor | None = None) -> str:
        """NaN gets through any weight and needs no backward pass. But it also gets through a mask over pairs."""
        real = self.real
        if poisoned is None:
            poisoned = real & (torch.arange(len(real), device=real.device) % 2 == 0)[:, None]
        if by_mask:
            (leaks,) = self.depends(run, real & ~poisoned, [poisoned])
        else:
            with disturbed(self._model, self._probe, (poisoned, torch.tensor(torch.nan))) as call:
                spoiled = run(call)[0][1].isnan().flatten(2).any(2).to(real.device)
            if not spoiled[poisoned].any():
                return "it could not be checked: its outputs do not depend on its token embeddings"
            leaks = bool(spoiled[real & ~poisoned].any())
        return "a row's outputs depend on the rows beside it" if leaks else ""

    def depends(self, run: Run, watched: torch.Tensor, places: Sequence[torch.Tensor]) -> list[bool]:
        """Whether the watched outputs depend on each set of places. However weakly, the gradient is then not zero."""
        with own_graph():
            amounts = torch.zeros(len(places), device=self.real.device, requires_grad=True)
            with (
                disturbed(self._model, self._probe, *zip(places, amounts, strict=True)) as call,
                WithoutZeroWeights(self._model),
            ):
                outputs = run(call)[0][1]
            outputs = outputs[watched.to(outputs.device)]
            pull = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).to(outputs)
            return [slope != 0 for slope in torch.autograd.grad(outputs, amounts, pull)[0].tolist()]


def _error_by_row(actual: torch.Tensor, expected: torch.Tensor, real: torch.Tensor) -> float:
    """The highest of the rows' mean relative errors. One token of a mixture may round to another expert."""
    if len(expected) == real.numel():
        actual, expected = actual.unflatten(0, real.shape), expected.unflatten(0, real.shape)
    if expected.ndim < 3:
        actual, expected, real = actual[:, None], expected[:, None], real.any(1, keepdim=True)
    actual, expected = actual.flatten(2).float(), expected.flatten(2).float()
    errors = (actual - expected).norm(dim=2) / expected.norm(dim=2).clamp(min=1e-30)
    return float((errors.where(real, 0).sum(1) / real.sum(1)).max())


def made_up_ids(backbone: nn.Module, shape: Sequence[int]) -> torch.Tensor:
    """The same on every rank, so that all come to one verdict. No marker and no special token is among them."""
    words = _words(backbone)[_MARKERS:]
    return words[torch.randint(len(words), tuple(shape), generator=torch.Generator().manual_seed(0))]


def _special_ids(backbone: nn.Module) -> list[int]:
    settings = getattr(getattr(backbone, "config", None), "__dict__", {})
    ids = (value for name, value in settings.items() if name.endswith(("_token_id", "_index")))
    return sorted({value for value in ids if isinstance(value, int) and 0 <= value < _vocabulary(backbone)})


def _vocabulary(backbone: nn.Module) -> int:
    stated = getattr(getattr(backbone, "config", None), "vocab_size", 100)
    return int(getattr(token_embeddings(backbone), "num_embeddings", None) or stated)


def _words(backbone: nn.Module) -> torch.Tensor:
    size, special = min(_vocabulary(backbone), 5000), _special_ids(backbone)
    return torch.tensor([i for i in range(min(_FIRST_WORD, size // 4), size) if i not in special])


def probe_like(backbone: nn.Module, call: Call, both_sides: bool = True) -> Call:
    device, generator = call.inputs.device, torch.Generator().manual_seed(0)
    limit = (getattr(backbone.config, "max_position_embeddings", None) or 0) - 3
    width = min(_WIDTH, limit) if limit > 0 else _WIDTH
    mask = torch.zeros(len(_ROWS), width, dtype=torch.bool)
    for row, (share, left) in enumerate(_ROWS):
        length = max(round(share * width), 1)
        mask[row, slice(-length, None) if left and both_sides else slice(length)] = True

    # What cannot be made up, such as a token's type or box, is drawn from the real tokens.
    places = call.mask.flatten().ne(0).float().cpu().add(1e-9).multinomial(mask.numel(), True, generator=generator)
    drawn = {name: x.detach().flatten(0, 1)[places.to(x.device)] for name, x in call.tokens.items()}
    tokens = {name: values.unflatten(0, mask.shape) for name, values in drawn.items()}
    tokens["attention_mask"] = mask.to(call.mask)
    if (given := tokens.get("position_ids")) is not None:
        columns = torch.arange(width).to(given).view(-1, *[1] * (given.ndim - 2))
        tokens["position_ids"] = columns.expand_as(given).clone()
    if "input_ids" in tokens:
        ids, special = made_up_ids(backbone, mask.shape), _special_ids(backbone)[: width // 2]
        # Some models count special tokens in a row: ESM its masks, as a share of the row or of the batch's width,
        # and RoBERTa its pads.
        ids[0, 1 : 1 + len(special)] = torch.tensor(special, dtype=ids.dtype)
        if (masked := getattr(backbone.config, "mask_token_id", None)) in special:
            ids[0, width // 2 + 1 :] = ids[2, 1::2] = masked
        pad = getattr(backbone.config, "pad_token_id", None)
        tokens["input_ids"] = ids.where(mask, pad if pad in special else 0).to(call.inputs)
    shared = _shared_tokens(mask)
    for values in tokens.values():
        values[_BRANCH, :shared] = values[0, :shared]

    context = {}
    if (states := call.context.get("encoder_hidden_states")) is not None:
        context["encoder_hidden_states"] = torch.randn(*mask.shape, states.shape[2], generator=generator).to(states)
    if (context_mask := call.context.get("encoder_attention_mask")) is not None:
        context["encoder_attention_mask"] = mask.roll(1, 0).to(device, context_mask.dtype)
    ready = {name: _causal_like(given, mask.to(device)) for name, given in call.ready_masks.items()}
    return Call(tokens, context, call.options, ready_masks=ready)


def _shared_tokens(mask: torch.Tensor) -> int:
    return int(mask[_BRANCH].count_nonzero()) // 2


def probe_tree(probe: Call) -> tuple[Tree, torch.Tensor]:
    """Its tree, whatever is later done to its tokens, and the places that its one branch with a prefix owns."""
    real = probe.mask.ne(0).cpu()
    names, shared = torch.arange(real.numel(), device="cpu").view_as(real), _shared_tokens(real)
    names[_BRANCH, :shared] = names[0, :shared]
    tree = tree_of(real.numpy(), names.numpy())
    assert tree is not None
    return tree, (real & (names // real.shape[1] == _BRANCH)).to(probe.mask.device)


def _causal_like(given: object, mask: torch.Tensor) -> torch.Tensor:
    allowed = mask[:, None, None].expand(-1, 1, mask.shape[1], -1).tril()
    if isinstance(given, torch.Tensor) and given.is_floating_point():
        return given.new_zeros(()).where(allowed, torch.finfo(given.dtype).min)
    return allowed


@contextmanager
def disturbed(backbone: nn.Module, call: Call, *changes: tuple[torch.Tensor, torch.Tensor]) -> Iterator[Call]:
    """For each (places, amount), adds that much of a fixed vector to the tokens' embeddings at those places.

    The places get an id of their own, by which they are found wherever a method or the model has moved them.
    """

    def changed(embeddings: torch.Tensor, places: list[torch.Tensor]) -> torch.Tensor:
        direction = torch.randn(embeddings.shape[-1], generator=torch.Generator().manual_seed(0)).to(embeddings)
        for where, (_, amount) in zip(places, changes, strict=True):
            embeddings = embeddings.where(~where.to(embeddings.device)[..., None], embeddings + amount * direction)
        return embeddings

    if "input_ids" not in call.tokens:
        yield replace(call, tokens=call.tokens | {"inputs_embeds": changed(call.inputs, [at for at, _ in changes])})
        return
    markers, ids = _words(backbone)[: len(changes)].tolist(), call.inputs
    for marker, (where, _) in zip(markers, changes, strict=True):
        ids = ids.masked_fill(where.to(ids.device), marker)

    def hook(_: nn.Module, args: tuple[object, ...], kwargs: Arguments, output: torch.Tensor) -> torch.Tensor:
        looked_up = next(iter((*args, *kwargs.values())))
        return changed(output, [looked_up == marker for marker in markers])

    with token_embeddings(backbone).register_forward_hook(hook, with_kwargs=True):
        yield replace(call, tokens=call.tokens | {"input_ids": ids})


class WithoutZeroWeights(TorchFunctionMode):
    """A gate or an adapter that starts at zero hides a path that training will open. This thread sees noise there."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        trained = (x for x in model.parameters() if x.requires_grad and type(x) is nn.Parameter and not x.is_meta)
        noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        self._stand_ins = {id(x): noise(x.shape).to(x) / 50 for x in trained if not x.any()}

    def __torch_function__(
        self, function: Forward, types: object, args: Sequence[object] = (), kwargs: Arguments | None = None
    ) -> object:
        leaves, form = upstream.flatten((args, kwargs or {}))
        args, named = upstream.unflatten([self._stand_ins.get(id(leaf), leaf) for leaf in leaves], form)
        return function(*args, **named)


@contextmanager
def first_layer_inputs(backbone: nn.Module) -> Iterator[list[torch.Tensor]]:
    outputs: list[torch.Tensor] = []
    first = nn.Identity() if (stack := layer_stack(backbone)) is None else backbone.get_submodule(f"{stack}.0")
    with first.register_forward_pre_hook(lambda _, args: outputs.extend(args[:1])):
        yield outputs
