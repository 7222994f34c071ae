"""Vision-language batches, against each family's own processor."""

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from multimodal import processor_of, prompts, rows_with_images

import fastbatch as fb

pytestmark = pytest.mark.filterwarnings("error:fastbatch")
FAMILIES = ["qwen2_vl", "llava", "llava_next", "idefics3", "mllama", "gemma3"]
OF_TOKENS = "input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids", "cross_attention_mask"


def plain(rows):
    """As users store them: the tokens without the batch's axis."""
    return [{name: np.asarray(own[0] if name in OF_TOKENS else own) for name, own in row.items()} for row in rows]


def by_the_processor(family, counts):
    texts, images = prompts(family, counts)
    batch = dict(processor_of(family)[0](text=texts, images=images, padding=True, return_tensors="pt"))
    if family == "mllama":  # It lets padding see the last image, to no effect.
        batch["cross_attention_mask"][batch["attention_mask"] == 0] = 0
    return batch


@pytest.mark.parametrize("counts", [(1, 1), (2, 2), (1, 3, 2), (2,)], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_is_the_processors_own_in_every_form_of_rows(family, counts):
    expected, given = by_the_processor(family, counts), rows_with_images(family, counts, return_tensors="pt")
    listed = [{name: own.tolist() for name, own in row.items()} for row in plain(given)]
    every = range(len(counts))
    for rows in (given, plain(given), listed, fb.Table(pa.Table.from_pylist(listed)).__getitems__(every)):
        for collator in (fb.Collator(processor_of(family)[0]), fb.Collator(pad_token_id=0)):
            torch.testing.assert_close(dict(collator(rows)), expected, check_dtype=False, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["qwen2_vl", "llava", "llava_next", "idefics3", "gemma3"])
@pytest.mark.parametrize("counts", [(0, 2), (1, 0, 1)], ids=str)
def test_rows_of_text_stand_beside_rows_with_images(family, counts):
    processor, expected = processor_of(family)[0], by_the_processor(family, counts)
    rows = plain(rows_with_images(family, counts, return_tensors="np"))
    rows[counts.index(0)] = {name: rows[counts.index(0)][name] for name in OF_TOKENS[:2]}
    names = max(rows, key=len)
    stored = datasets.Dataset.from_list([{name: np.asarray(row.get(name)).tolist() for name in names} for row in rows])
    for data in (rows, fb.Table(rows), stored, fb.Table(stored)):
        read = getattr(data, "__getitems__", lambda chosen: [rows[i] for i in chosen])
        for collator in (fb.Collator(processor), fb.Collator(pad_token_id=0)):
            assert not any("pixel" in name or "image" in name for name in collator(read([counts.index(0)])))
            torch.testing.assert_close(dict(collator(read(range(len(rows))))), expected, check_dtype=False)


def test_patches_and_grids_of_images_and_videos_are_joined_by_their_names():
    def row(patches, grids):
        return {"input_ids": [5] * patches, "pixel_values": np.ones((patches, 12)), "image_grid_thw": grids}

    video = {"input_ids": [5], "pixel_values_videos": torch.ones(8, 12, dtype=torch.bfloat16)}
    video |= {"video_grid_thw": [2, 2, 2], "second_per_grid_ts": 0.5}
    batch = fb.Collator(pad_token_id=0, pad_to_multiple_of=8)(
        [row(4, [1, 2, 2]), video, row(12, [[1, 2, 2], [1, 2, 4]])]
    )
    assert (batch["pixel_values"].shape, batch["pixel_values"].dtype) == ((16, 12), torch.float32)
    assert batch["image_grid_thw"].tolist() == [[1, 2, 2], [1, 2, 2], [1, 2, 4]]
    assert (batch["video_grid_thw"].tolist(), batch["second_per_grid_ts"].tolist()) == ([[2, 2, 2]], [0.5])
    torch.testing.assert_close(batch["pixel_values_videos"], video["pixel_values_videos"])


def test_a_single_image_needs_no_axis_of_its_own_and_is_not_rounded():
    rows = plain(rows_with_images("llava", (1, 1), return_tensors="np"))
    batch = fb.Collator(pad_token_id=0, pad_to_multiple_of=32)(
        [row | {"pixel_values": row["pixel_values"][0]} for row in rows]
    )
    torch.testing.assert_close(batch["pixel_values"], by_the_processor("llava", (1, 1))["pixel_values"])
    assert "pixel_mask" not in batch


def test_a_videos_frames_beside_a_caption_stay_stacked_or_the_change_is_refused():
    collator, video = fb.Collator(pad_token_id=0), {"input_ids": [5, 6], "pixel_values": np.ones((4, 3, 8, 8))}
    with pytest.warns(UserWarning, match="stacked as a video's frames"):
        assert collator([video, video])["pixel_values"].shape == (2, 4, 3, 8, 8)
    for others, shape in (([], (2, 4, 3, 8, 8)), ([{"input_ids": [5]}], (8, 3, 8, 8))):
        rows = fb.Table([video, video, *others]).__getitems__([0, 1])
        assert fb.CausalLMCollator(pad_token_id=0)(rows)["pixel_values"].shape == shape
    with pytest.raises(ValueError, match=r"'pixel_values' had equally many.*processor"):
        collator([video, video | {"pixel_values": np.ones((2, 3, 8, 8))}])


@pytest.mark.parametrize("family", ["qwen2_vl", "llava", "idefics3", "gemma3"])
@pytest.mark.parametrize("ready", [False, True])
def test_placeholders_get_no_labels(family, ready):
    processor, rows = processor_of(family)[0], plain(rows_with_images(family, (1, 2), return_tensors="np"))
    rows = [row | {"labels": row["input_ids"]} for row in rows] if ready else rows
    name = {"qwen2_vl": "<|image_pad|>", "gemma3": "<image_soft_token>"}.get(family, "<image>")
    for given in (processor, processor.tokenizer):
        batch = fb.CausalLMCollator(given)(rows)
        ids, labels = batch["input_ids"], batch["labels"]
        assert (labels[ids == processor.tokenizer.convert_tokens_to_ids(name)] == -100).all()
        assert (ids == processor.tokenizer.convert_tokens_to_ids(name)).sum() > 3
        assert torch.equal(labels[(ids > 3) & (ids < 12)], ids[(ids > 3) & (ids < 12)])


@pytest.mark.parametrize("family", ["llava", "qwen2_vl"])
def test_placeholders_that_nothing_names_are_refused(family):
    rows = plain(rows_with_images(family, (1, 2), return_tensors="np"))
    rows = [{name: value for name, value in row.items() if name != "mm_token_type_ids"} for row in rows]
    masking = fb.MaskedLMCollator(pad_token_id=0, mask_token_id=1, vocab_size=999)
    for collator in [fb.CausalLMCollator(pad_token_id=0), *[fb.PackingCollator(), masking] * (family == "llava")]:
        with pytest.raises(ValueError, match=r"get labels.*processor"):
            collator(rows)


def test_placeholders_of_sound_are_refused_too_unless_a_mask_leaves_them_out():
    row = {"input_ids": [5, 9, 9, 9, 9, 6], "input_features": np.ones((1, 8, 4))}
    with pytest.raises(ValueError, match=r"'input_features'.*get labels"):
        fb.CausalLMCollator(pad_token_id=0)([row])
    batch = fb.CausalLMCollator(pad_token_id=0)([row | {"completion_mask": [0] * 5 + [1]}])
    assert batch["labels"].tolist() == [[-100] * 5 + [6]]


def test_images_are_packed_only_where_positions_are_plain():
    processor, rows = processor_of("llava")[0], plain(rows_with_images("llava", (1, 0, 2), return_tensors="np"))
    batch = fb.PackingCollator(processor)(rows)
    torch.testing.assert_close(batch["pixel_values"], by_the_processor("llava", (1, 0, 2))["pixel_values"])
    assert (batch["labels"][batch["input_ids"] == processor.image_token_id] == -100).all()
    with pytest.raises(ValueError, match="'image_grid_thw' cannot be packed"):
        fb.PackingCollator()(rows_with_images("qwen2_vl", (1, 1)))


def test_pixtrals_images_are_padded_to_the_largest():
    pictures, images = transformers.PixtralImageProcessorPil(patch_size=8), prompts("llava", (2, 1))[1]
    rows = [{"input_ids": [5], **pictures(own, return_tensors="pt")} for own in images]
    batch = fb.Collator(pad_token_id=0)(rows)
    for name, expected in pictures([*images[0], *images[1]], return_tensors="pt").items():
        assert torch.equal(batch[name], expected)


def test_every_column_of_a_batch_of_one_loses_that_axis():
    def row(n):
        per_token = {
            "input_ids": [[5] * n],
            "bbox": [[[1] * 4] * n],
            "weight": [[0.5] * n],
            "completion_mask": [[1] * n],
        }
        return {name: torch.tensor(own) for name, own in per_token.items()} | {"pixel_values": torch.ones(1, 3, 8, 8)}

    shapes = {name: own.shape for name, own in fb.Collator(pad_token_id=0)([row(2), row(3)]).items()}
    assert shapes["weight"] == shapes["completion_mask"] == shapes["bbox"][:2] == shapes["input_ids"] == (2, 3)
    images = [own for (own,) in prompts("llava", (1, 1))[1]]
    for pictures in (transformers.DetrImageProcessorPil(do_resize=False), transformers.ViTImageProcessorPil()):
        batch = fb.Collator(pictures)([pictures(own, return_tensors="pt") for own in images])
        torch.testing.assert_close(dict(batch), dict(pictures(images, return_tensors="pt")))
