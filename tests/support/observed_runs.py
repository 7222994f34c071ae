"""Runs beside the stock program, observed without hooks, since a hook is unknown code and keeps the padding."""

import re
import warnings
from dataclasses import dataclass, field

import torch
import transformers
from peaks import peak_bytes_added
from same_runs import skewed_rows
from torch.utils._python_dispatch import TorchDispatchMode
from trainer_runs import TASKS, trainer_of

import fastbatch as fb

aten = torch.ops.aten


@dataclass
class Run:
    """What a piece of work gave, what it warned of, and the tokens that went through its layers' activations."""

    value: object = None
    warnings: list = field(default_factory=list)
    # The input of each activation, as (whether it needs a gradient, its tokens, its sum).
    activations: list = field(default_factory=list)
    # The tokens of backward passes. The check makes none.
    trained: int = 0
    peak_bytes: int = 0

    @property
    def computed(self):
        return sum(tokens for _, tokens, _ in self.activations)

    @property
    def computed_without_gradients(self):
        return sum(tokens for needs_gradient, tokens, _ in self.activations if not needs_gradient)


class _Counting(TorchDispatchMode):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (aten.gelu.default, aten.silu.default):
            self.run.activations.append((args[0].requires_grad, args[0].shape[:-1].numel(), float(args[0].sum())))
        elif operator in (aten.gelu_backward.default, aten.silu_backward.default):
            self.run.trained += args[0].shape[:-1].numel()
        return operator(*args, **kwargs or {})


def observe(work, run=None):
    """Does the work from a fixed random state."""
    run = run or Run()
    transformers.set_seed(0)
    with warnings.catch_warnings(record=True) as caught, _Counting(run):
        warnings.simplefilter("always")
        run.value = work()
    run.warnings += [warning for warning in caught if str(warning.message).startswith("fastbatch")]
    return run


def observe_call(make_model, call, **options):
    """Gives the second of two calls of a stock model, and of an unpadded one, whose first call includes the check."""

    def second_call(prepare):
        transformers.set_seed(0)
        model = make_model()
        first = observe(lambda: (prepare(model), call(model)))
        return observe(lambda: call(model), Run(warnings=first.warnings))

    return second_call(lambda model: model), second_call(lambda model: fb.unpad(model, **options))


class _ForgetsFirstStep(transformers.TrainerCallback):
    def __init__(self, run):
        self.run = run

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            self.run.activations.clear()


def trained_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])


def observe_training(make_trainer, measures_memory=False, **options):
    """Gives a stock run and an attached one. Their value is the update, and their activations begin with step 2."""

    def training(attaches):
        transformers.set_seed(0)
        trainer, run = make_trainer(), Run()
        trainer.add_callback(_ForgetsFirstStep(run))
        before = trained_weights(trainer.model)

        def train():
            if attaches:
                fb.attach(trainer, **options)
            trainer.train()

        if measures_memory:
            run.peak_bytes = peak_bytes_added(lambda: observe(train, run), torch.device("cpu"))
        else:
            observe(train, run)
        run.value = trained_weights(trainer.model) - before
        return run

    return training(attaches=False), training(attaches=True)


def small_trainer(folder, task, model=None, rows=None, **arguments):
    """By default it makes three steps, on batches that are mostly padding."""
    model = TASKS[task]() if model is None else model
    usual = {"learning_rate": 0.02, "num_train_epochs": 1, "per_device_train_batch_size": 8}
    usual |= {"per_device_eval_batch_size": 8}
    return trainer_of(folder, model, rows or skewed_rows(task), **usual | arguments)


def padded_batch(task, count=8, labels=True):
    batch = dict(fb.Collator(pad_token_id=0)(skewed_rows(task, count)))
    return batch if labels else {name: batch[name] for name in ("input_ids", "attention_mask")}


def gradient_after(loss, model):
    model.zero_grad()
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def messages(run):
    return [str(warning.message) for warning in run.warnings]


def assert_same_value(stock, ours, tolerance=2e-5):
    expected, found = (torch.as_tensor(run.value).detach().double() for run in (stock, ours))
    assert found.shape == expected.shape, f"{found.shape} for {expected.shape}"
    error = float((found - expected).norm() / expected.norm())
    assert error < tolerance, f"{error:.2g} off"


def assert_gains(stock, ours, tolerance=2e-5):
    """Asserts the stock result, from far fewer tokens, without a warning."""
    assert messages(ours) == [], messages(ours)
    assert_same_value(stock, ours, tolerance)
    found, padded = (ours.trained, stock.trained) if stock.trained else (ours.computed, stock.computed)
    assert 0 < found < 0.8 * padded, f"{found} tokens for {padded}"
    assert ours.peak_bytes <= stock.peak_bytes, f"{ours.peak_bytes} bytes for {stock.peak_bytes}"


def assert_keeps_padding(stock, ours, unknown):
    """Asserts the stock result, from the stock tokens, with one line that matches `unknown` and gives the override."""
    assert_same_value(stock, ours)
    assert ours.trained == stock.trained, f"{ours.trained} tokens for {stock.trained}"
    assert ours.computed == stock.computed, f"{ours.computed} tokens for {stock.computed}"
    assert ours.peak_bytes <= 1.01 * stock.peak_bytes, f"{ours.peak_bytes} bytes for {stock.peak_bytes}"
    assert len(ours.warnings) == 1, messages(ours)
    [line] = messages(ours)
    assert issubclass(ours.warnings[0].category, UserWarning)
    assert line.startswith("fastbatch: ")
    assert "\n" not in line
    assert re.search(unknown, line), line
    assert re.search(r"\d%", line), line
    assert "force=True" in line, line
