import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import fastbatch as fb


def collate(rows, **options):
    """The batch from lists, once it is seen that the buffer path agrees."""
    collator = pickle.loads(pickle.dumps(fb.Collator(**{"pad_token_id": 0} | options)))
    batch = collator(rows)
    assert repr(collator(fb.Table(rows).__getitems__(range(len(rows))))) == repr(batch)
    return batch


def test_custom_columns_have_their_own_width_and_pad_value():
    batch = collate(
        [{"input_ids": [1] * 3, "extra": [2] * 8}, {"input_ids": [1] * 5, "extra": [2] * 11}], pad_values={"extra": -7}
    )
    assert batch["input_ids"].shape == (2, 5)
    assert batch["extra"].tolist() == [[2] * 8 + [-7] * 3, [2] * 11]


def test_text_and_objects_come_through():
    batch = collate(
        [
            {"input_ids": [1], "id": "a", "words": ["x"], "note": None},
            {"input_ids": [], "id": "b", "words": [], "note": "n"},
        ]
    )
    assert (batch["id"], batch["words"], batch["note"]) == (["a", "b"], [["x"], []], [None, "n"])
    assert batch["attention_mask"].tolist() == [[1], [0]]


def test_nested_lists_and_dicts():
    batch = fb.Collator(pad_token_id=0, pad_choices=True)(
        [
            {"input_ids": [[1, 2], [1, 2, 3]], "query": {"input_ids": [4]}},
            {"input_ids": [[1, 2, 3, 4]], "query": {"input_ids": [5, 6]}},
        ]
    )
    assert batch["input_ids"].tolist() == [[[1, 2, 0, 0], [1, 2, 3, 0]], [[1, 2, 3, 4], [0, 0, 0, 0]]]
    assert torch.equal(batch["attention_mask"], batch["input_ids"].sign())
    assert batch["query"]["attention_mask"].tolist() == [[1, 0], [1, 1]]
    assert batch.to("meta")["query"]["input_ids"].is_meta


@pytest.mark.parametrize("with_mask", [False, True])
def test_left_padded_positions_give_unpadded_logits(with_mask):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_head=1, n_layer=1, vocab_size=9)).eval()
    rows = [{"input_ids": ids} | ({"attention_mask": [1] * len(ids)} if with_mask else {}) for ids in ([5], [5, 6])]
    batch = collate(rows, padding_side="left", return_position_ids=True)
    assert batch["position_ids"].tolist() == [[0, 0], [0, 1]]
    torch.testing.assert_close(model(**batch).logits[0, 1], model(torch.tensor([[5]])).logits[0, 0])


def test_a_label_vector_is_no_sequence():
    rows = [{"input_ids": [1, 2, 3], "labels": labels} for labels in ([0.0, 1.0, 0.0], [1, 0.0, 0])]
    torch.testing.assert_close(collate(rows, pad_to_multiple_of=8)["labels"], torch.tensor([[0.0, 1, 0], [1, 0, 0]]))


def test_a_supplied_mask_is_kept_and_absent_labels_are_left_out():
    batch = collate(
        [
            {"input_ids": [0, 5], "attention_mask": [False, True], "labels": None},
            {"input_ids": [0], "attention_mask": [True], "labels": None},
        ]
    )
    assert batch.keys() == {"input_ids", "attention_mask"}
    torch.testing.assert_close(batch["attention_mask"], torch.tensor([[0, 1], [1, 0]]))


def test_empty_batches_and_rows():
    assert fb.Collator(pad_token_id=0)([]) == {}
    assert collate([{"input_ids": []}, {"input_ids": []}])["input_ids"].shape == (2, 0)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_workers_integer_fields_share_one_allocation_and_no_later_batch_reuses_any(tmp_path, workers):
    rows = [{"input_ids": [1, 2], "label": 1, "weight": 0.5}, {"input_ids": [8, 9], "label": 0, "weight": 0.5}]
    first, _ = DataLoader(rows, collate_fn=fb.Collator(pad_token_id=0), num_workers=workers)
    storages = {first[name].untyped_storage().data_ptr() for name in ("input_ids", "attention_mask", "labels")}
    assert len(storages) == (1 if workers else 3)
    assert (first["attention_mask"].tolist(), first["labels"].tolist()) == ([[1, 1]], [1])
    torch.save(dict(first), tmp_path / "batch.pt")
    assert torch.load(tmp_path / "batch.pt")["input_ids"].tolist() == [[1, 2]]


def test_the_tokenizers_side_is_followed_when_it_changes(tokenizer_of):
    collator = fb.Collator(tokenizer_of("bert"))
    tokenizer_of("bert", "left")
    assert collator([{"input_ids": [5]}, {"input_ids": [5, 6]}])["input_ids"][0].tolist() == [0, 5]


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ({"input_ids": None}, {}, "column 'input_ids', row 1 of the batch: found null"),
        ({"input_ids": [1, None]}, {}, "column 'input_ids', row 1 of the batch: found null"),
        ({"input_ids": [1, "a"]}, {}, "column 'input_ids', row 1 of the batch: found text"),
        ({"input_ids": "12"}, {}, "column 'input_ids', row 1 of the batch: found text"),
        ({"input_ids": [1.5]}, {}, "column 'input_ids', row 1 of the batch: found a float"),
        ({"input_ids": [2**63]}, {}, "column 'input_ids', row 1 of the batch: a value overflows"),
        ({"input_ids": np.array([2**63], "u8")}, {}, "column 'input_ids', row 1 of the batch: a value overflows"),
        ({"score": 1e300}, {}, "column 'score', row 1 of the batch: a value overflows"),
        ({"score": None}, {}, "column 'score', row 1 of the batch: found null"),
        ({"other": 1}, {}, "column 'other', row 1 of the batch: the column is present"),
        ({"input_ids": [1, 2]}, {"padding": False}, "column 'input_ids', row 1 of the batch has 2 values"),
        (
            {"input_ids": [1, 2]},
            {"padding": "max_length", "max_length": 1},
            "row 1 of the batch has 2 values, more than max_length",
        ),
        ({"input_ids": [1, 2]}, {"label_padding": "inputs"}, "column 'labels', row 1 of the batch is not as long"),
        ({"labels": [1, 2]}, {"label_padding": "none"}, "column 'labels', row 1 of the batch has 2 values"),
        ({}, {"pad_token_id": None}, "no pad token"),
    ],
)
def test_bad_rows(second, options, message):
    good = {"input_ids": [1], "labels": [1], "score": 1.0}
    with pytest.raises(ValueError, match=message):
        fb.Collator(**{"pad_token_id": 0} | options)([good, good | second])


def test_errors_from_a_table_name_the_datasets_row():
    table = fb.Table(pa.table({"input_ids": [[1], [2], [3]], "label": [0, 1, None]}))
    with pytest.raises(ValueError, match="column 'label', row 2: found null"):
        fb.Collator(pad_token_id=0)(table.__getitems__([2]))


def test_a_tokenizer_without_a_pad_token_is_refused():
    with pytest.raises(ValueError, match=r"tokenizer\.pad_token = tokenizer\.eos_token"):
        fb.Collator(transformers.AutoTokenizer.from_pretrained("openai-community/gpt2"))


def stacked(arrays, shape, pad=0):
    return np.stack(
        [np.pad(a, [(0, n - own) for n, own in zip(shape, a.shape, strict=True)], constant_values=pad) for a in arrays]
    )


@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "f4", "?"])
@pytest.mark.parametrize("channels", [(), (3,), (2, 3)])
def test_images(dtype, channels):
    images = [np.random.default_rng(0).integers(0, 99, (*channels, *size)).astype(dtype) for size in ((5, 9), (7, 6))]
    batch = collate(
        [{"pixel_values": image, "labels": [4] * len(image)} for image in images],
        pad_to_multiple_of=4,
        pad_values={"pixel_values": 1},
    )
    torch.testing.assert_close(batch["pixel_values"], torch.from_numpy(stacked(images, (*channels, 8, 12), 1)))
    assert np.array_equal(batch["pixel_mask"], stacked([np.ones((5, 9)), np.ones((7, 6))], (8, 12)))


@pytest.mark.parametrize(("name", "features"), [("input_values", ()), ("input_features", (6,))])
def test_audio(name, features):
    sounds = [np.random.default_rng(0).random((frames, *features), np.float32) for frames in (3, 5)]
    batch = collate([{name: torch.from_numpy(sound)} for sound in sounds], pad_to_multiple_of=4)
    assert np.array_equal(batch[name], stacked(sounds, (8, *features)))
    assert batch["attention_mask"].sum(1).tolist() == [3, 5]
    beside_text = collate([{name: sound.tolist(), "input_ids": [1]} for sound in sounds])
    assert (beside_text[f"{name}_mask"].sum(1).tolist(), beside_text["attention_mask"].tolist()) == ([3, 5], [[1], [1]])


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("pixel_values", [np.zeros((8, 8, 3))] * 2, "row 0 .*channels, height, width"),
        ("pixel_values", [np.zeros((3, 8, 8)), np.zeros((1, 8, 8))], "row 1 .*equally many channels"),
        ("pixel_values", [np.zeros((8, 8)), None], "row 1 of the batch: found null"),
        ("input_features", [np.zeros((80, 8)), np.zeros((80, 9))], "row 1 .*time first"),
        ("latents", [np.zeros((8, 8)), np.zeros(8)], "row 1 of the batch has 1 axes"),
        ("latents", [np.zeros((1, 1), "f2"), np.zeros((1, 1), "f4")], "row 0 of the batch: its dtype differs"),
    ],
)
def test_bad_arrays(name, values, message):
    with pytest.raises(ValueError, match=f"column '{name}', {message}"):
        fb.Collator()([{name: value} for value in values])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_images_of_many_shapes_with_any_number_of_workers():
    generator = np.random.default_rng(0)
    images = [generator.integers(0, 255, shape, np.uint8) for shape in generator.integers(20, (120, 400), (400, 2))]
    labels = [[1] * length for length in generator.integers(1, 90, 400)]
    table = fb.Table({"pixel_values": images, "labels": labels, "row": range(400)})
    collator, runs = fb.Collator(pad_to_multiple_of=32, pad_values={"pixel_values": 255}), []
    for workers in (0, 2, 4):
        sampler = fb.ShapeSampler([image.shape for image in images], 8, pad_to_multiple_of=32)
        loader = DataLoader(table, batch_sampler=sampler, collate_fn=collator, num_workers=workers)
        runs.append([[], []])
        for epoch in runs[-1]:
            for batch in loader:
                epoch.append(batch["row"].tolist())
                (shape,) = {tuple(-(-side // 32) * 32 for side in images[row].shape) for row in epoch[-1]}
                assert np.array_equal(batch["pixel_values"], stacked([images[row] for row in epoch[-1]], shape, 255))
            assert sorted(row for batch in epoch for row in batch) == list(range(400))
    assert runs[0] == runs[1] == runs[2]
    assert runs[0][0] != runs[0][1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning needs CUDA")
def test_batches_can_be_pinned():
    rows = [{"input_ids": [1], "pixel_values": np.zeros((2, 2)), "id": "a"}]
    (batch,) = DataLoader(rows, collate_fn=fb.Collator(pad_token_id=0), pin_memory=True)
    assert all(value.is_pinned() for name, value in batch.items() if name != "id")
    assert batch.to("cuda", non_blocking=True)["input_ids"].is_cuda


def test_a_table_that_has_given_batches_still_pickles():
    table, collator = fb.Table({"input_ids": [[1], [2, 3]]}), fb.Collator(pad_token_id=0, return_tensors="np")
    batch = collator(table.__getitems__([0, 1]))["input_ids"]
    assert np.array_equal(collator(pickle.loads(pickle.dumps(table)).__getitems__([0, 1]))["input_ids"], batch)
