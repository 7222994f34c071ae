"""The names that processors give to images, video and sound, and rows that lack them."""

from collections.abc import Iterable, Mapping

from fastbatch._core.arguments import Numbers
from fastbatch._core.lists import transpose
from fastbatch.table.row_source import Columns, Row

# Inputs that are not tokens.
MEDIA = "input_values", "input_features", "pixel_values", "pixel_values_videos"
# What a processor says of each image, video or clip, with the axes that it has in a batch.
DETAILS = {
    **dict.fromkeys(["second_per_grid_ts", "batch_num_images"], 1),
    **dict.fromkeys(["image_grid_thw", "video_grid_thw", "image_grid_hws", "image_sizes", "image_sizes_videos"], 2),
    **dict.fromkeys(["spatial_shapes", "aspect_ratio_ids", "feature_attention_mask"], 2),
    **dict.fromkeys(["image_position_ids", "video_position_ids", "aspect_ratio_mask"], 3),
    "pixel_attention_mask": 4,
}
# What it says of each token, with the axes that it has in a row. In a row of text alone, all that is zero.
TOKEN_KINDS = {"mm_token_type_ids": 1, "token_type_ids": 1, "cross_attention_mask": 3}
OPTIONAL = frozenset([*MEDIA, *DETAILS, "input_features_mask", "mm_token_type_ids", "cross_attention_mask"])

# Columns that may have None, for a row or for a token.
WITH_GAPS = OPTIONAL | {"token_type_ids", "word_ids", "sequence_ids"}


def transposed(rows: Iterable[Row], numbers: Numbers = None) -> Columns:
    """The rows by column. A row of text beside rows with media has None for those."""
    rows = rows if isinstance(rows, (list, tuple)) else list(rows)
    try:
        return transpose(rows, numbers)
    except ValueError:
        if not all(isinstance(row, Mapping) for row in rows):
            raise
        names = {name: None for row in rows for name in row if name in OPTIONAL or name in TOKEN_KINDS}
        if names.keys().isdisjoint(MEDIA):
            raise
    return transpose([names | dict(row) for row in rows], numbers)
