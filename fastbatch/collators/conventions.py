"""What a processor or a model says about its batches. Both are read by Hugging Face's names."""

from dataclasses import dataclass, fields, replace
from typing import Any

_KINDS = "image", "video", "audio"
# A tokenizer that comes without its processor has only the spelling to go by.
_SPELLINGS = "<image> <video> <audio> <|image|> <|image_pad|> <|video_pad|> <|AUDIO|> <image_soft_token> [IMG]"
# Its processor does not say. This is the default of its config.
_SPEECHT5_FRAMES_A_STEP = 2


@dataclass(frozen=True)
class Conventions:
    """None where nothing is known."""

    # The tokens that stand for an image, a video or a clip, and those that may if a batch has any.
    placeholders: tuple[int, ...] | None = None
    likely_placeholders: tuple[int, ...] | None = None
    # Whether a processor or a model has been seen, which would have named its placeholders.
    knows_media: bool | None = None
    wants_pixel_mask: bool | None = None
    wants_audio_mask: bool | None = None
    audio_pad: float | None = None
    pads_audio_left: bool | None = None
    # As Whisper's features have it: (bins, frames).
    has_time_last: bool | None = None
    # The token that a decoder of speech is given first, in training as in generation, and that decoder's padding.
    decoder_start: int | None = None
    decoder_pad: int | None = None
    # Of a decoder that makes a spectrogram.
    frames_a_step: int | None = None
    # The column of sound, and the narrowest batch of it that the model can train on.
    least_sound: tuple[str, int] | None = None

    def __or__(self, other: "Conventions") -> "Conventions":
        """A processor's with a model's. The first stands, but for what a processor can only presume."""
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        both = Conventions(*(theirs if ours is None else ours for ours, theirs in pairs))
        return replace(both, frames_a_step=other.frames_a_step or self.frames_a_step)


def tokenizer_in(given: Any) -> Any:
    """A processor's, or what was given, or None for what only prepares images or sound."""
    if hasattr(given, "get_vocab"):
        return given
    if hasattr(getattr(given, "tokenizer", None), "pad_token_id"):
        return given.tokenizer
    return None if hasattr(given, "sampling_rate") or hasattr(given, "preprocess") else given


def of_processor(given: Any) -> Conventions:
    tokenizer = tokenizer_in(given)
    sound = getattr(given, "feature_extractor", None) or getattr(given, "audio_processor", given)
    pictures = getattr(given, "image_processor", given)
    has_sound, has_pictures = hasattr(sound, "sampling_rate"), hasattr(pictures, "preprocess")
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}
    spelt = [added.get(str(getattr(given, f"{kind}_token", ""))) for kind in _KINDS]
    listed = (
        [] if given is tokenizer else [token for kind in _KINDS for token in getattr(given, f"{kind}_token_ids", ())]
    )
    return Conventions(
        placeholders=_ids([*_placeholders_of(given), *_placeholders_of(tokenizer), *spelt, *listed]),
        likely_placeholders=_ids([*map(added.get, _SPELLINGS.split())]),
        knows_media=has_sound or has_pictures or None,
        wants_pixel_mask="pixel_mask" in getattr(pictures, "model_input_names", ()) if has_pictures else None,
        wants_audio_mask=getattr(sound, "return_attention_mask", None) if has_sound else None,
        audio_pad=getattr(sound, "padding_value", None),
        pads_audio_left=getattr(sound, "padding_side", None) == "left" if has_sound else None,
        has_time_last=hasattr(sound, "nb_max_frames") if has_sound else None,
        decoder_start=added.get("<|startoftranscript|>"),
        frames_a_step=_SPEECHT5_FRAMES_A_STEP if type(given).__name__.startswith("SpeechT5") else None,
    )


def of_model(model: Any) -> Conventions:
    config = getattr(model, "config", None)
    encoder = getattr(config, "encoder", config)
    return Conventions(
        placeholders=_ids(_placeholders_of(config)),
        knows_media=config is not None or None,
        # These checkpoints were trained without one, on padding of zeros.
        wants_audio_mask=False if getattr(encoder, "feat_extract_norm", None) == "group" else None,
        has_time_last=True if getattr(config, "model_type", None) == "whisper" else None,
        decoder_start=getattr(config, "decoder_start_token_id", None),
        decoder_pad=getattr(config, "pad_token_id", None),
        frames_a_step=getattr(config, "reduction_factor", None),
        least_sound=_least_sound(encoder),
    )


def _least_sound(config: Any) -> tuple[str, int] | None:
    """Works out the width that holds one of SpecAugment's spans, or else one frame."""
    masks = getattr(config, "apply_spec_augment", True) and getattr(config, "mask_time_prob", 0)
    width: int = getattr(config, "mask_time_length", 1) if masks else 1
    layers = [*zip(config.conv_kernel, config.conv_stride, strict=True)] if hasattr(config, "conv_stride") else []
    for kernel, stride in reversed(layers):
        width = (width - 1) * stride + kernel
    return ("input_values" if layers else "input_features", width) if width > 1 else None


def _placeholders_of(holder: object) -> list[object]:
    return [getattr(holder, f"{kind}_token_{end}", None) for kind in _KINDS for end in ("id", "index")]


def _ids(candidates: list[Any]) -> tuple[int, ...] | None:
    return tuple(sorted({token for token in candidates if isinstance(token, int)})) or None
