import pytest
from trainer_runs import VERSION_5

import fastbatch as fb

if not VERSION_5:
    pytest.skip("TRL needs transformers 5", allow_module_level=True)
import trl
from prefix_runs import sharing_trainer, with_prefixes
from trl_trainers import update_of

pytestmark = pytest.mark.filterwarnings("error:fastbatch")


@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "Reward", "GRPO", "RLOO"])
def test_it_ends_at_the_stock_weights_and_the_log_counts_the_repeats(tmp_path, kind):
    found = with_prefixes(tmp_path, kind)
    assert found["error"] < 1e-5
    assert found["tokens"] < 0.8 * found["line"]  # Generating is counted too, and shares nothing.
    assert found["log"][-1].count("were repeats of a prefix") == 1 + (kind in ("DPO", "KTO", "RLOO"))


def prompts_in_micro_batches(trainer):
    counts, compute_loss = [], trainer.compute_loss

    def noting(model, inputs, **options):
        counts.append(len(inputs["prompt_ids"].unique(dim=0)))
        return compute_loss(model, inputs, **options)

    trainer.compute_loss = noting
    trainer.train()
    return counts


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
    stock = trl.GRPOTrainer._generate_single_turn

    def uneven(*given, **options):
        answers, *rest = stock(*given, **options)
        return [answer[: 1 + answer[0] % 6] for answer in answers], *rest

    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", uneven)
    assert with_prefixes(tmp_path, "GRPO", **arguments)["error"] < 1e-5


def test_nothing_moves_where_nothing_would_be_shared(tmp_path):
    ours = sharing_trainer(tmp_path, "GRPO")
    fb.unpad(ours.model, share_prefixes=False)
    fb.attach(ours)
    assert max(prompts_in_micro_batches(ours)) > 1
    assert "repeats" not in update_of(ours, strategy="unpadded")[2][-1]
