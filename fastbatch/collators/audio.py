"""The rule for sound."""

from functools import partial

from fastbatch._core.cells import cells_of
from fastbatch._core.fill import ONES, VALUES
from fastbatch._core.lists import rank_of, read_tokens
from fastbatch.collators.arrays import Arrays
from fastbatch.collators.batch import Draft
from fastbatch.collators.images import Joined
from fastbatch.table.row_source import Columns

# Whisper's features have one of these numbers of bins first, and are padded to whole half seconds.
_WHISPER_BINS, _WHISPER_FRAMES, _HALF_SECOND = (80, 128), 3000, 50


class Audio(Joined):
    """Waveforms or features, padded along time. Without tokens beside them, they are the inputs that the mask is of."""

    turn = 1

    def settle(self) -> None:
        super().settle()
        settings, known = self.settings, self.settings.conventions
        self.pad = settings.pads.get(self.name, known.audio_pad or 0)
        self.companions = (f"{self.name}_mask" if self.beside_tokens else "attention_mask",)
        self._cost = settings.cost.unfixed if self.beside_tokens else settings.cost
        self._has_time_last = known.has_time_last
        self._may_be_clips = self.beside_tokens and self.name == "input_features" and "is_longer" not in self.names
        self._are_clips = self._may_be_clips and "feature_attention_mask" in self.names

    def measure(self, columns: Columns, draft: Draft) -> None:
        values, (mask,), known = columns[self.name], self.companions, self.settings.conventions
        if self._may_be_clips and isinstance(values, list):
            self._are_clips |= rank_of(values) == 3 or any(value is None for value in values)
        if self._are_clips:
            self.join(self.name, 3, values, draft)
            if mask in columns:
                self.join(mask, 2, columns[mask], draft)
            return
        audio = Arrays(values, self.name, draft.rows)
        # Some extractors, such as AST's, give a spectrogram of a fixed size under that name.
        is_spectrogram = self.name == "input_values" and audio.rank > 1
        if is_spectrogram and known.wants_audio_mask is None:
            raise ValueError(
                f"{audio.place(0)} has {audio.rank} axes. Pass each waveform as (samples,), as squeeze() gives."
            )
        time = int(self._is_time_last(audio))
        remedy = "Put time first, as in (frames, features), with equally many features, or pass the processor"
        audio.require_equal(slice(0, 1) if time else slice(1, None), remedy)
        frames, left = cells_of(None, audio.lengths(time), self.name, draft.rows), bool(known.pads_audio_left)
        is_fixed = time or is_spectrogram or "is_longer" in self.names
        shape = [*audio.largest]
        width = shape[time] = frames.longest if is_fixed else self.settings.width(frames, self._cost)
        draft.apart[self.name] = partial(audio.padded, shape, self.pad or 0, left=[time] * left)
        if mask in columns:
            given = read_tokens(columns[mask], mask, draft.rows)
            if not is_fixed:
                given.check_aligned(frames)
            draft.fields.append((mask, given, given.longest if is_fixed else width, 0, VALUES, left))
        elif known.wants_audio_mask is not False and (not is_fixed or frames.shortest < width):
            draft.fields.append((mask, frames, width, 0, ONES, left))

    def _is_time_last(self, audio: Arrays) -> bool:
        """Without a processor or a model, the first batch that shows it decides."""
        if audio.rank != 2 or self.name != "input_features":
            return False
        if self._has_time_last is not None:
            return self._has_time_last
        (first, last), varies = audio.largest, [len(set(sizes)) > 1 for sizes in zip(*audio.shapes, strict=True)]
        is_spectrogram = first in _WHISPER_BINS and (last % _HALF_SECOND == 0 or (varies[1] and last > _HALF_SECOND))
        if varies[0] or is_spectrogram or last == _WHISPER_FRAMES:
            self._has_time_last = not varies[0]
        return bool(self._has_time_last)
