"""What a Trainer checkpoint says of the plan that its run was on."""

import json
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from fastbatch.planning.cursor import State

# Kept among the callbacks' states in trainer_state.json. A run on the trainer's own batches saves nothing there.
STATE_NAME = "fastbatch"
STEP = "global_step"


def saved_plan(checkpoint: str | Path | None) -> State | None:
    if not checkpoint or not (path := Path(checkpoint, TRAINER_STATE_NAME)).is_file():
        return None
    state = json.loads(path.read_text("utf-8"))
    saved: State | None = (state.get("stateful_callbacks") or {}).get(STATE_NAME)
    # A run that goes on without fastbatch leaves the plan, but copies its entry into later checkpoints.
    is_stale = saved is not None and saved.get(STEP, state["global_step"]) != state["global_step"]
    return None if is_stale else saved
