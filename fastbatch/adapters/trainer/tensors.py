"""Making a stock collator's tensors several times as fast. On a GPU, they can take longer than an unpadded pass."""

from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
import torch
from transformers import BatchEncoding

from fastbatch.common.overriding import method_replaced


def quick_tensors() -> AbstractContextManager[None]:
    """Has tokenizers make the same tensors through NumPy, which reads rows of ids much faster than torch does."""
    stock = BatchEncoding.convert_to_tensors

    def convert_to_tensors(batch: Any, tensor_type: Any = None, prepend_batch_axis: bool = False) -> Any:
        for name, rows in batch.items() if tensor_type == "pt" and not prepend_batch_axis else ():
            if type(rows) is list and rows and type(rows[0]) is list:
                with suppress(ValueError):  # The stock method says what is wrong with uneven rows.
                    if (array := np.array(rows)).dtype == np.int64:
                        batch[name] = torch.from_numpy(array)
        return stock(batch, tensor_type, prepend_batch_axis)

    return method_replaced(BatchEncoding, convert_to_tensors)
