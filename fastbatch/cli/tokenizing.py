"""Tokenizers for the commands."""

from typing import Any

import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

_SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}


def named_tokenizer(name: str) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(
            f"The tokenizer {name!r} could not be loaded: {reason} Give a model's name or folder."
        ) from None


def word_tokenizer(texts: list[list[str]]) -> Any:
    """One token for each word that occurs twice in the texts, made without any download."""
    words = Tokenizer(models.WordLevel(unk_token=_SPECIAL["unk_token"]))
    words.normalizer = normalizers.BertNormalizer()
    words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    special = [*_SPECIAL.values()]
    learner = trainers.WordLevelTrainer(vocab_size=8000, min_frequency=2, special_tokens=special, show_progress=False)
    words.train_from_iterator((text for column in texts for text in column), learner)
    marks = [(mark, words.token_to_id(mark)) for mark in ("[CLS]", "[SEP]")]
    words.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", marks)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=names, **_SPECIAL)
