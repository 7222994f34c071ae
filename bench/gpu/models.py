"""Models of real sizes, with random weights that are made on the device."""

import tempfile
from typing import Any

import torch
import transformers

from gpu.data import MAX_LENGTH, VOCABULARY, make_tokenizer
from gpu.jobs import Entry

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
_SIZE_NAMES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_SIZES = {
    "bert": (30522, 768, 3072, 12, 12),
    "1b": (128256, 2048, 8192, 16, 32),
    "8b": (128256, 4096, 14336, 32, 32),
    "tiny": (VOCABULARY, 64, 64, 1, 4),
}


def _sizes(entry: Entry) -> dict[str, int]:
    sizes = dict(zip(_SIZE_NAMES, _SIZES["tiny" if entry.tiny else entry.job.model], strict=True))
    return sizes | ({"num_hidden_layers": entry.layers} if entry.layers else {})


def bert(entry: Entry, head: Any) -> Any:
    """Makes BERT, with its dropout."""
    with torch.device(DEVICE):
        return head.from_config(transformers.BertConfig(pad_token_id=0, **_sizes(entry)))


def llama_with_lora(entry: Entry) -> Any:
    """Makes a Llama 3 in bfloat16 or in 4 bits, with adapters of rank 16 on its linear layers."""
    import peft

    config = transformers.LlamaConfig(
        **_sizes(entry),
        num_key_value_heads=2 if entry.tiny else 8,
        tie_word_embeddings=entry.job.model == "1b",
        max_position_embeddings=2 * MAX_LENGTH,
        pad_token_id=0,
        eos_token_id=1,
        use_cache=False,
    )
    dtype = torch.bfloat16 if CUDA else torch.float32
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if entry.job.is_quantized or "unsloth" in entry.words:  # Both happen only while a model is loaded.
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            del model
            if "unsloth" in entry.words:
                return _loaded_by_unsloth(folder, entry.job.is_quantized)
            bits = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, quantization_config=bits, device_map={"": 0 if CUDA else "cpu"}
            )
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def _loaded_by_unsloth(folder: str, is_quantized: bool) -> Any:
    from unsloth import FastLanguageModel

    make_tokenizer().save_pretrained(folder)
    model, _ = FastLanguageModel.from_pretrained(folder, MAX_LENGTH, load_in_4bit=is_quantized)
    return FastLanguageModel.get_peft_model(model, r=16, lora_alpha=8, lora_dropout=0.0)


class FlashByPositions:
    """Attention over one line of rows, by torch's own flash kernel, called as transformers calls flash-attn."""

    def __init__(self) -> None:
        self.positions = None

    def __call__(
        self, _module: Any, query: Any, key: Any, value: Any, _mask: Any, *, scaling: float, position_ids: Any, **_: Any
    ) -> tuple[torch.Tensor, None]:
        if self.positions is not position_ids:  # Once for a pass, since it waits for the device.
            starts = (position_ids[0] == 0).nonzero()[:, 0]
            self.offsets = torch.cat([starts, starts.new_tensor([query.shape[2]])]).int()
            self.positions, self.longest = position_ids, int(self.offsets.diff().max())
        lines = (part[0].transpose(0, 1).bfloat16() for part in (query, key, value))
        rows = self.offsets, self.offsets, self.longest, self.longest
        return torch.ops.aten._flash_attention_forward(*lines, *rows, 0.0, True, False, scale=scaling)[0][None], None


def use_flash_by_positions(model: Any) -> None:
    transformers.AttentionInterface.register("by_positions", FlashByPositions())
    model.config._attn_implementation = "by_positions"
