"""Masks are independent wherever a collator is taken, and the same in a second run."""

import copy
import multiprocessing
import pickle
from itertools import islice

import pytest
import tokenizers
import torch
import transformers
from torch.utils.data import DataLoader

import fastbatch as fb

ROWS = [{"input_ids": [5] * 200}]


def masker():
    return fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=1000, return_tensors="np")


def places(batch):
    return tuple((batch["labels"] != -100).flatten().tolist())


def by_copies():
    collator = masker()
    twins = [copy.copy(collator), copy.deepcopy(collator), *(pickle.loads(pickle.dumps(collator)) for _ in range(2))]
    return [own(ROWS) for own in (collator, *twins, copy.copy(twins[0]))]


def in_a_pool():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(masker(), [ROWS] * 4, chunksize=1)


def in_forked_processes():
    context, collator, found = multiprocessing.get_context("fork"), masker(), []
    for _ in range(3):
        queue = context.SimpleQueue()
        context.Process(target=lambda own: own.put(collator(ROWS)), args=[queue]).start()
        found.append(queue.get())
    return found


def from_one_pickle():
    pickled = pickle.dumps(masker())
    return [pickle.loads(pickled)([{"input_ids": [token] * 200}]) for token in (5, 6, 7)]


@pytest.mark.parametrize("run", [by_copies, in_a_pool, in_forked_processes, from_one_pickle])
def test_independent_and_repeatable(run):
    first, second = ([*map(places, run())] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)


def test_a_sampler_over_a_table_resumes_its_masks_with_any_workers():
    table = fb.Table(ROWS * 6)

    def masks(workers=0, state=None):
        sampler = fb.BatchSampler(fb.lengths_of(table), 1)
        if state:
            sampler.load_state_dict(sampler.state_dict(state))
        loader = DataLoader(table, batch_sampler=sampler, collate_fn=masker(), num_workers=workers)
        return [places(batch) for _ in range(2) for batch in loader]

    assert len(set(unbroken := masks())) == 12
    assert masks(2) == unbroken
    assert masks(0, 4) == masks(2, 4) == unbroken[4:]
    collator, (rows,) = masker(), islice(fb.BatchSampler(fb.lengths_of(table), 1), 1)
    assert len({places(collator(table.__getitems__(rows))) for _ in range(2)}) == 2


def trained(model, trainer):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.train_from_iterator(["the cat sat on the mat and then that hen ate"] * 5, trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, mask_token="<m>", pad_token="<p>")


BPE, TRAINERS = tokenizers.models.BPE, tokenizers.trainers
VOCABULARIES = {
    "suffix": lambda: trained(BPE(), TRAINERS.BpeTrainer(vocab_size=24, end_of_word_suffix="</w>")),
    "prefix": lambda: trained(BPE(), TRAINERS.BpeTrainer(vocab_size=24, continuing_subword_prefix="@@")),
    "words": lambda: trained(tokenizers.models.WordLevel(), TRAINERS.WordLevelTrainer()),
    "unmarked": lambda: trained(BPE(), TRAINERS.BpeTrainer(vocab_size=14)),
}


@pytest.mark.parametrize("given", ["offset_mapping", "word_ids", None])
@pytest.mark.parametrize("kind", VOCABULARIES)
def test_whole_words_of_any_fast_tokenizer(kind, given):
    tokenizer = VOCABULARIES[kind]()
    encoded = tokenizer("that cat ate the hen on the mat", return_offsets_mapping=given == "offset_mapping")
    row, words = dict(encoded) | ({"word_ids": encoded.word_ids()} if given == "word_ids" else {}), encoded.word_ids()
    collator = fb.MaskedLMCollator(tokenizer, whole_word_mask=True, mlm_probability=0.5)
    if (kind, given) == ("unmarked", None):
        with pytest.raises(ValueError, match="return_offsets_mapping=True"):
            collator([row])
        return
    chosen = collator([row] * 64)["labels"] != -100
    together = [torch.equal(chosen[:, i], chosen[:, i + 1]) for i in range(len(words) - 1)]
    assert together == [words[i] == words[i + 1] for i in range(len(words) - 1)]
    assert any(together) == (kind != "words")
