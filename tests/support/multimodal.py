"""Real processors and tiny models for images and sound, built without a download."""

import functools

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

WORDS = ["<pad>", "<unk>", "<s>", "</s>", *"abcdefgh"]
TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
TEXT |= {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


def word_tokenizer(*added, **named):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({own: i for i, own in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": named}
    names = ["input_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **specials)
    tokenizer.add_tokens(list(added), special_tokens=True)
    return tokenizer


class _WithoutVideo:
    """Video processors need torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None if argument is None else super().check_argument_for_proper_class(name, argument)


@functools.cache
def processor_of(family):
    """With the text that stands for one image."""
    square, sizes = {"height": 16, "width": 16}, {"shortest_edge": 16}
    if family == "qwen2_vl":
        tokenizer = word_tokenizer("<|image_pad|>", "<|video_pad|>", "<|vision_start|>")
        pictures = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=4096)
        kind = type("Qwen2VLProcessor", (_WithoutVideo, transformers.Qwen2VLProcessor), {})
        return kind(pictures, tokenizer, None), "<|vision_start|> <|image_pad|>"
    if family in ("llava", "llava_next"):
        options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        if family == "llava":
            pictures = transformers.CLIPImageProcessorPil(size=sizes, crop_size=square)
            return transformers.LlavaProcessor(pictures, word_tokenizer("<image>"), **options), "<image>"
        grids = [[16, 32], [32, 16], [32, 32]]
        pictures = transformers.LlavaNextImageProcessorPil(size=sizes, crop_size=square, image_grid_pinpoints=grids)
        return transformers.LlavaNextProcessor(pictures, word_tokenizer("<image>"), **options), "<image>"
    if family == "idefics3":
        pictures = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
        )
        return transformers.Idefics3Processor(pictures, word_tokenizer(), image_seq_len=4), "<image>"
    if family == "mllama":
        pictures = transformers.MllamaImageProcessorPil(size=square)
        return transformers.MllamaProcessor(pictures, word_tokenizer("<|image|>", "<|python_tag|>")), "<|image|>"
    tokenizer = word_tokenizer(image_token="<image_soft_token>", boi_token="<boi>", eoi_token="<eoi>")
    pictures = transformers.Gemma3ImageProcessorPil(size=square)
    return transformers.Gemma3Processor(pictures, tokenizer, image_seq_length=4), "<boi>"


def prompts(family, counts):
    """For each count, a text and that many images of their own sizes."""
    generator, image = np.random.default_rng(0), processor_of(family)[1]

    def picture():
        return Image.fromarray(generator.integers(0, 255, (*generator.integers(12, 40, 2), 3), np.uint8))

    texts = [f"a {f'{image} b ' * n}{' '.join('cdefgh'[: 1 + i % 6])}" for i, n in enumerate(counts)]
    return texts, [[picture() for _ in range(n)] for n in counts]


def rows_with_images(family, counts, **options):
    """As the processor gives them: each is a batch of one."""
    processor = processor_of(family)[0]
    pairs = zip(*prompts(family, counts), strict=True)
    return [processor(text=[text], images=[own] if own else None, **options) for text, own in pairs]


def vision_model(family):
    torch.manual_seed(0)
    ids = processor_of(family)[0].tokenizer.convert_tokens_to_ids
    if family == "qwen2_vl":
        text = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
        tokens = {f"{kind}_token_id": ids(f"<|{kind}_pad|>") for kind in ("image", "video")}
        tokens["vision_start_token_id"] = ids("<|vision_start|>")
        config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **tokens)
        return transformers.Qwen2VLForConditionalGeneration(config)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision, text = transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes), transformers.LlamaConfig(**TEXT)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=ids("<image>"))
    return transformers.LlavaForConditionalGeneration(config)


def whisper(frames=3000, **changes):
    torch.manual_seed(0)
    sizes = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in [("layers", 1), ("attention_heads", 1), ("ffn_dim", 8)]
    }
    tokens = {"vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    config = transformers.WhisperConfig(d_model=8, max_source_positions=frames // 2, **sizes | tokens | changes)
    return transformers.WhisperForConditionalGeneration(config)


def wav2vec2(norm):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2), "mask_time_prob": 0.0}
    norms = {"feat_extract_norm": norm, "do_stable_layer_norm": norm == "layer"}
    return transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, **convolutions, **norms))


def sounds(*samples):
    return [np.random.default_rng(n).normal(size=n).astype(np.float32) for n in samples]
