"""`precompute` gives what its function gives now, whatever has changed in a model or in an imported helper."""

import importlib
import sys
from contextlib import nullcontext
from functools import partial

import peft
import pytest
import torch
from trainer_runs import tiny

import fastbatch as fb

ROWS = {"ids": [[5, 6, 7], [8, 9, 10]]}


def with_adapters():
    def lora():
        return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)

    model = peft.get_peft_model(tiny("ForCausalLM", "llama"), lora())
    model.add_adapter("other", lora())
    return model.eval()


def scorer(model):
    def scores(batch):
        with torch.no_grad():
            return {"score": model(torch.tensor(batch["ids"])).logits.std((1, 2)).tolist()}

    return scores


def stored(fn, folder, **options):
    return list(fb.precompute(ROWS, fn, inputs="ids", cache_dir=folder / "cache", **options)["score"])


def results_in(folder):
    return len(list(folder.glob("cache/*/manifest.json")))


def scaled(factor, module, inputs, output):
    return output * factor


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.disable_adapter(),
        lambda model: nullcontext(model.set_adapter("other")),
        lambda model: model.lm_head.register_forward_hook(partial(scaled, 2)),
    ],
    ids=["disable_adapter", "set_adapter", "a partial as a hook"],
)
def test_a_changed_model_is_run_again(tmp_path, change):
    fn = scorer(model := with_adapters())
    before = stored(fn, tmp_path)
    with change(model):
        assert stored(fn, tmp_path) == fn(ROWS)["score"] != before
    assert stored(fn, tmp_path) == fn(ROWS)["score"]


def test_an_equal_model_finds_the_result(tmp_path):
    for fn in [scorer(with_adapters()), scorer(with_adapters())] * 2:
        assert stored(fn, tmp_path) == fn(ROWS)["score"]
    assert results_in(tmp_path) == 1


def test_a_layers_private_attribute_counts(tmp_path):
    class Scaled(torch.nn.Module):
        def forward(self, batch):
            return {"score": [self._factor * ids[0] for ids in batch["ids"]]}

    layer = Scaled()
    for layer._factor in (1, 2):
        assert stored(layer, tmp_path) == layer(ROWS)["score"]


@pytest.fixture
def write_helper(tmp_path, monkeypatch):
    def write(number):
        (package / "inner.py").write_text(f"NUMBER = {number}")
        for name in [name for name in sys.modules if name.startswith("own_helpers")]:
            del sys.modules[name]

    (package := tmp_path / "code" / "own_helpers").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "outer.py").write_text("def number():\n    from .inner import NUMBER\n    return NUMBER")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    write(0)


def by_import(batch):
    import own_helpers.inner

    return {"score": [own_helpers.inner.NUMBER] * 2}


def through_another_helper(batch):
    def number():
        from own_helpers import outer

        return outer.number()

    return {"score": [number()] * 2}


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("fn", [by_import, through_another_helper])
def test_an_edit_of_a_helper_that_the_body_imports_counts(tmp_path, write_helper, fn, is_loaded):
    for number in (1, 2, 1):
        write_helper(number)
        if is_loaded:
            fn(ROWS)
        assert stored(fn, tmp_path) == [number] * 2
    assert results_in(tmp_path) == 2


def test_an_installed_package_is_not_imported_to_look_at_it(tmp_path):
    def fn(batch):
        if not batch:
            import this  # noqa: F401
        return {"score": [1, 2]}

    assert stored(fn, tmp_path) == [1, 2]
    assert "this" not in sys.modules


def test_a_module_that_is_imported_by_a_computed_name_needs_a_key(tmp_path):
    def fn(batch):
        return {"score": [importlib.import_module("math").pi] * 2}

    with pytest.raises(ValueError, match=r"import_module.*Pass key="):
        stored(fn, tmp_path)
    assert stored(fn, tmp_path, key=1) == fn(ROWS)["score"]


def test_a_value_that_is_found_by_a_computed_name_needs_a_key(tmp_path):
    def fn(batch):
        return {"score": globals()["ROWS"]["ids"][0][:2]}

    with pytest.raises(ValueError, match=r"globals.*Pass key="):
        stored(fn, tmp_path)
    assert stored(fn, tmp_path, key=1) == [5, 6]


def test_a_tokenizers_backend_needs_a_key_since_it_keeps_the_last_calls_truncation(tmp_path, tokenizer_of):
    tokenizer = tokenizer_of("small gpt2")

    def fn(batch):
        return {"score": [len(tokenizer.backend_tokenizer.encode("a few words"))] * 2}

    with pytest.raises(ValueError, match=r"backend_tokenizer.*Pass key="):
        stored(fn, tmp_path)
    assert stored(fn, tmp_path, key=1) == fn(ROWS)["score"]
