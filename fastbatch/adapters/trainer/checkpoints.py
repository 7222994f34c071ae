"""What a Trainer checkpoint says of the plan that its run was on."""

import json
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from fastbatch.planning.cursor import State

# Kept among the callbacks' states in trainer_state.json. A run on the trainer's own batches saves nothing there.
STATE_NAME = "fastbatch"


def saved_plan(checkpoint: str | Path | None) -> State | None:
    if not checkpoint or not (path := Path(checkpoint, TRAINER_STATE_NAME)).is_file():
        return None
    callbacks: dict[str, State] = json.loads(path.read_text("utf-8")).get("stateful_callbacks") or {}
    return callbacks.get(STATE_NAME)
