"""Random rows of one part or several, and a model for each kind."""

from trainer_runs import tiny

MODELS = {
    "one part": lambda: tiny("ForSequenceClassification"),
    "padded beforehand": lambda: tiny("ForSequenceClassification"),
    "seq2seq": lambda: tiny("ForSeq2SeqLM", "t5"),
    "choices": lambda: tiny("ForMultipleChoice"),
}


def drawn_row(kind, generator):
    ids, more = ([5] * length for length in generator.integers(1, 40, 2))
    if kind == "padded beforehand":
        return {"input_ids": ids + [0] * len(more), "attention_mask": [1] * len(ids) + [0] * len(more), "labels": 0}
    return {"input_ids": [ids, more, [6]] if kind == "choices" else ids, "labels": more if kind == "seq2seq" else 0}
