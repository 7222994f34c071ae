"""Small trainers with dropout, for the tests of `compare`."""

from trainer_runs import task_rows, tiny, trainer_of

import fastbatch as fb

ROWS = task_rows("classification", 24)
IDS = [{"input_ids": row["input_ids"]} for row in ROWS]
DROPOUT = {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}


def classifier(folder, rows=ROWS, **arguments):
    model = tiny("ForSequenceClassification", num_labels=3, **DROPOUT)
    return trainer_of(folder, model, rows, **{"optim": "adamw_torch", "learning_rate": 0.01} | arguments)


def causal(folder, **arguments):
    model = tiny("ForCausalLM", "llama", attention_dropout=0.3)
    return trainer_of(folder, model, IDS, fb.CausalLMCollator(pad_token_id=0), learning_rate=0.1, **arguments)
