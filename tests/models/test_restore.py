"""Whole models that were pickled while unpadded."""

import io
import pickletools
import zipfile

import pytest
import torch
from families import VERSION_5, batch_of, error_of, loss_on_real_tokens, small, tokens_of, with_labels
from released import GOLDEN

import fastbatch as fb

pytestmark = pytest.mark.filterwarnings("error:fastbatch", "ignore:.*out of its softmax")


def test_a_pickle_names_one_function_of_ours_and_no_class():
    ours = fb.unpad(small("bert", "ForMaskedLM"), keep_logits=False)
    ours(**with_labels(batch_of(ours)))
    torch.save(ours, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    names = {argument for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    assert {name for name in names if "fastbatch" in name} == {"fastbatch.models.restore patch_on_load"}


@pytest.mark.skipif(not VERSION_5, reason="they hold transformers 5's classes")
@pytest.mark.parametrize("version", [1, 2])
def test_stored_models_open_with_their_settings(version):
    models = torch.load(GOLDEN / f"unpadded-models-{version}.pt", weights_only=False)
    assert len(models) == 4
    for name, ours in models.items():
        stock, batch = type(ours)(ours.config), batch_of(ours, lengths=(60, 2, 3, 4, 2, 3))
        stock.load_state_dict(ours.state_dict())
        if name == "backbone":
            with pytest.warns(UserWarning, match="force=True"):
                assert error_of(stock, ours, batch, loss_on_real_tokens, unpadded=False) == 0
            fb.unpad(ours, method=ours.fastbatch_patch.options.method, force=True)
            assert error_of(stock, ours, batch, loss_on_real_tokens) < 1e-5
        elif name == "answers":
            assert (ours(**batch).start_logits[batch["attention_mask"] == 0] < -1e30).all()
        else:
            batch = with_labels(batch) if name == "masked" else batch | {"labels": torch.arange(6) % 2}
            assert error_of(stock, ours, batch) < 1e-5
            assert (ours(**batch).logits is None) == (name == "masked")
        assert tokens_of(ours, batch) == (80 if name == "answers" else 74)
        fb.unpad(ours, method="off")
        assert not any(key == "forward" or "fastbatch" in key for part in ours.modules() for key in vars(part))
