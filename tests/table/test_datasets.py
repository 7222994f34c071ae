import pickle
import tracemalloc

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from PIL import Image
from processes import run_python
from torch.utils.data import DataLoader, default_collate
from toys import named_rows

import fastbatch as fb

COLLATOR = fb.Collator(pad_token_id=0)


def listed(batch):
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in batch.items()}


def add_token(batch):
    return {"input_ids": [[*ids, 7] for ids in batch["input_ids"]]}


@pytest.fixture
def dataset():
    return datasets.concatenate_datasets([datasets.Dataset.from_list(named_rows(9, seed)) for seed in range(3)])


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d,
        lambda d: d.shuffle(seed=0).select(range(3, 20)),
        lambda d: d.select(range(5, 20)),
        lambda d: d.filter(lambda row: row["labels"] > 0),
        lambda d: d.shuffle(seed=0).with_format("torch", columns=["input_ids"]),
        lambda d: d.with_format("numpy"),
        lambda d: d.with_transform(add_token),
    ],
)
def test_a_table_has_the_rows_that_the_dataset_yields(dataset, change):
    dataset = change(dataset)
    table, rows = pickle.loads(pickle.dumps(fb.Table(dataset))), list(dataset)
    assert list(map(listed, table)) == list(map(listed, rows))
    assert fb.lengths_of(dataset).tolist() == fb.lengths_of(table).tolist() == [len(row["input_ids"]) for row in rows]
    assert listed(COLLATOR(table.__getitems__([9, 0, 4]))) == listed(COLLATOR([rows[9], rows[0], rows[4]]))


def test_a_random_transform_runs_once_for_all_columns(dataset):
    def noise(batch):
        return dict.fromkeys("ab", np.random.random(len(batch["labels"])).tolist())

    assert all(row["a"] == row["b"] for row in fb.Table(dataset.with_transform(noise)))


def test_a_dataset_on_disk_pickles_by_path(tmp_path):
    datasets.Dataset.from_dict({"input_ids": [[1] * 10**4] * 50}).save_to_disk(tmp_path)
    assert len(pickle.dumps(fb.Table(datasets.load_from_disk(tmp_path)))) < 5000


def test_lengths_of_five_million_rows_come_from_offsets():
    offsets = np.arange(5_000_001, dtype=np.int32) * 3
    ids = pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))
    dataset = datasets.Dataset(pa.table({"input_ids": ids}), fingerprint="given")
    dataset._getitem = None  # Decoding any row would fail.
    assert np.array_equal(fb.lengths_of(dataset), np.full(5_000_000, 3))


def test_other_collators_take_a_tables_rows(dataset, tokenizer_of):
    dataset = dataset.remove_columns("unused")
    stock = transformers.DataCollatorWithPadding(tokenizer_of("bert"))
    for ours, theirs in zip(*(DataLoader(d, 4, collate_fn=stock) for d in (fb.Table(dataset), dataset)), strict=True):
        assert listed(ours) == listed(theirs)
    assert default_collate(fb.Table({"x": [1, 2]}).__getitems__([1, 0]))["x"].tolist() == [2, 1]


def test_changes_made_by_a_wrapping_collator_count(dataset):
    rows = fb.Table(dataset).__getitems__([0, 1])
    for row in rows:
        row["input_ids"] = [5]
    assert COLLATOR(rows)["input_ids"].tolist() == [[5], [5]]


def test_a_mixture_takes_the_buffer_path(dataset):
    mixture = fb.Mixture(
        {"a": dataset.shuffle(seed=0), "b": fb.Table(named_rows(5)), "c": dataset.data.table}, 50, alpha=0
    )
    rows = mixture.__getitems__(range(3, 40))
    assert listed(COLLATOR(rows)) == listed(COLLATOR(list(mixture)[3:40]))
    assert "data" not in vars(rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.bool])
def test_precomputed_tensors_round_trip_and_collate(tmp_path, dtype):
    def embed(batch):
        return {
            "scalar": [torch.tensor(n).to(dtype) for n in batch["n"]],
            "fixed": torch.tensor(batch["n"])[:, None].expand(-1, 4).to(dtype),
            "varying": [torch.full((n, 2), n).to(dtype) for n in batch["n"]],
        }

    fb.save(fb.precompute({"n": [2, 0, 3]}, embed, inputs="n", cache_dir=tmp_path / "c", batch_size=2), tmp_path / "t")
    table, expected = fb.load(tmp_path / "t"), embed({"n": [2, 0, 3]})
    for name, values in expected.items():
        torch.testing.assert_close(list(table[name]), list(values), rtol=0, atol=0)
    batch = COLLATOR(table.__getitems__([0, 1, 2]))
    torch.testing.assert_close(batch["fixed"], expected["fixed"])
    torch.testing.assert_close(batch["varying"], torch.nn.utils.rnn.pad_sequence(expected["varying"], batch_first=True))
    assert fb.lengths_of(table, "varying").tolist() == [2, 0, 3]


def test_precompute_gets_decoded_images_and_sees_their_files_change(tmp_path):
    for shade, size in ((10, 2), (200, 3)):
        Image.new("L", (size, size), shade).save(tmp_path / "image.png")
        images = datasets.Dataset.from_dict({"image": [str(tmp_path / "image.png")]}).cast_column(
            "image", datasets.Image()
        )
        for data in (images, list(images)):
            table = fb.precompute(
                data, lambda b: {"pixels": list(map(np.asarray, b["image"]))}, inputs="image", cache_dir=tmp_path
            )
            assert table[0]["pixels"].tolist() == [[shade] * size] * size


@pytest.mark.slow
def test_precompute_sees_weights_and_finds_a_tokenizers_results_again(tmp_path):
    script = """
import sys, torch, transformers, fastbatch as fb
tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
torch.manual_seed(0)
config = transformers.BertConfig(hidden_size=4, num_attention_heads=1, num_hidden_layers=1)
model = transformers.BertModel(config).eval()

@torch.no_grad()
def embed(batch):
    print("computed")
    return {"vector": model(**tokenizer(batch["text"], padding=True, truncation=True, return_tensors="pt"))[1]}

for texts in (["a cat"], ["a dog"], ["a dog"]):
    fb.precompute({"text": texts}, embed, inputs="text", cache_dir=sys.argv[1])
model.pooler.dense.bias.data += int(sys.argv[2])
fb.precompute({"text": texts}, embed, inputs="text", cache_dir=sys.argv[1])
"""
    assert [run_python("-c", script, tmp_path, change).count("computed") for change in (0, 1)] == [2, 1]


def test_precompute_streams_in_bounded_memory(tmp_path):
    tracemalloc.start()
    table = fb.precompute(
        {"n": range(400)}, lambda b: {"x": np.ones((len(b["n"]), 2**17))}, inputs="n", cache_dir=tmp_path, batch_size=4
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(table) == 400
    assert peak < 100 * 2**20  # The column has 400 MiB.


def test_a_mixture_sees_a_transform_that_is_set_after_it_was_measured():
    dataset = datasets.Dataset.from_dict({"input_ids": [[1, 2], [3]]})
    mixture = fb.Mixture({"a": dataset}, 2)
    unmeasured = pickle.dumps(mixture)
    fb.lengths_of(mixture)
    assert len(pickle.dumps(mixture)) == pytest.approx(len(unmeasured), abs=20)
    dataset.set_transform(lambda rows: {"input_ids": [[9] for _ in rows["input_ids"]]})
    assert fb.lengths_of(mixture).tolist() == [1, 1]
    assert fb.Collator(pad_token_id=0)(mixture.__getitems__([0, 1]))["input_ids"].tolist() == [[9], [9]]
