import pytest
import torch
import transformers
from trainer_runs import VERSION_5
from unpadded_runs import inputs_of

import fastbatch as fb

if not VERSION_5:
    pytest.skip("TRL needs transformers 5", allow_module_level=True)
from prefix_runs import ROLLOUTS, sharing_trainer, with_prefixes
from trl_trainers import small_tokenizer, update_of

pytestmark = pytest.mark.filterwarnings("error:fastbatch")


@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO"])
def test_it_ends_at_the_stock_weights_and_the_log_counts_the_repeats(tmp_path, kind):
    found = with_prefixes(tmp_path, kind)
    assert found["error"] < 1e-5
    assert found["tokens"] < 0.8 * found["line"]  # Generating is counted too, and shares nothing.
    assert found["log"][-1].count("were repeats of a prefix") == 1 + (kind in ("DPO", "KTO", "RLOO"))


def prompts_in_micro_batches(trainer):
    def prompts(_, batch):
        ids = batch["input_ids"][:, : -ROLLOUTS["max_completion_length"]]
        return torch.is_grad_enabled() and len(ids.unique(dim=0))

    with inputs_of(trainer.model, prompts) as counts:
        trainer.train()
    return list(filter(None, counts))


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_the_answers_to_a_prompt_meet_in_one_micro_batch(tmp_path, kind):
    fb.attach(trainer := sharing_trainer(tmp_path, kind))
    assert prompts_in_micro_batches(trainer) == [1] * 8


@pytest.mark.parametrize(
    "arguments",
    [
        {"loss_type": "grpo", "beta": 0.1, "num_iterations": 2, "max_steps": 3},
        {"loss_type": "dr_grpo", "steps_per_generation": 6, "max_steps": 3},
        {"loss_type": "cispo", "steps_per_generation": 2, "pad_to_multiple_of": 4},
        {"steps_per_generation": 2, "gradient_accumulation_steps": 3, "max_steps": -1, "num_generations": 2},
        {"loss_type": "bnpo"},
        {"top_entropy_quantile": 0.5},
    ],
    ids=str,
)
def test_rows_move_only_where_the_update_stays_the_same(tmp_path, monkeypatch, arguments):
    """Answers are cut to uneven lengths. The fourth case has a short last step."""
    stock = transformers.GenerationMixin.generate

    def uneven(model, input_ids, **options):
        ids, start = stock(model, input_ids=input_ids, **options), input_ids.shape[1]
        return ids.where(torch.arange(ids.shape[1]) <= start + ids[:, [start]] % 6, small_tokenizer().eos_token_id)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", uneven)
    found = with_prefixes(tmp_path, "GRPO", **arguments)
    assert found["error"] < 1e-5
    assert found["tokens"] < found["line"]


def test_nothing_moves_where_nothing_would_be_shared(tmp_path):
    ours = sharing_trainer(tmp_path, "GRPO")
    fb.unpad(ours.model, share_prefixes=False)
    fb.attach(ours)
    assert max(prompts_in_micro_batches(ours)) > 1
    assert "repeats" not in update_of(ours, strategy="unpadded")[2][-1]
