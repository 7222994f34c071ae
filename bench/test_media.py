"""Patches and features of real sizes, against a copy of the finished batch."""

import numpy as np
import pytest
import sets

import fastbatch as fb


def qwen_patches(generator):
    """COCO's images, cut into patches of 14 x 14."""
    shapes = sets.read_rows("images/coco2014_trainvalno5k_shapes.csv")
    for row in generator.choice(len(shapes), 8):
        grid = [1, *(int(shapes[row][side]) // 28 * 2 for side in ("height", "width"))]
        patches = generator.random((grid[1] * grid[2], 1176), np.float32)
        yield {"input_ids": [9] * (len(patches) // 4) + [5] * 40, "pixel_values": patches, "image_grid_thw": [grid]}


def llava_images(generator):
    for count in generator.integers(1, 3, 8):
        yield {
            "input_ids": [9] * 576 * count + [5] * 40,
            "pixel_values": generator.random((count, 3, 336, 336), np.float32),
        }


def whisper_features(generator):
    return ({"input_features": generator.random((80, 3000), np.float32), "labels": [5] * n} for n in range(20, 36))


def features_with_time_first(generator):
    """LibriSpeech's lengths, as w2v-BERT's extractor makes them."""
    for samples in generator.choice(sets.speech_lengths("train-clean-100"), 16):
        yield {"input_features": generator.random((samples // 320, 160), np.float32), "labels": [5] * 40}


@pytest.mark.parametrize("make", [qwen_patches, llava_images, whisper_features, features_with_time_first])
def test_join_arrays(raced, make):
    rows, collator = list(make(np.random.default_rng(0))), fb.Collator(pad_token_id=0)
    name = "pixel_values" if "pixel_values" in rows[0] else "input_features"
    finished = {key: value.numpy() for key, value in collator(rows).items()}
    assert finished[name].sum(dtype=float) == pytest.approx(sum(row[name].sum(dtype=float) for row in rows))
    works = {"fastbatch": lambda: collator(rows), "plain copy": lambda: [own.copy() for own in finished.values()]}
    raced(f"join arrays: {make.__name__.replace('_', ' ')}", works, 41)
