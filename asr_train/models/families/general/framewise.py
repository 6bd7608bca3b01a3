"""What CTC models and transducers share: a blank, a frame rate, and a vocabulary that can be replaced."""

from abc import abstractmethod
from bisect import bisect_right
from typing import Any

import numpy as np

from asr_train.core import private_apis
from asr_train.core.batch import Batch
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models import hf, hub, vocabulary
from asr_train.models.families.general.adapter import Adapter
from asr_train.models.families.general.features import SHORTEST
from asr_train.models.frozen_outputs import FrozenOutputs, is_frozen
from asr_train.models.outputs import Encoded
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer

_OTHER_LENGTHS = (SHORTEST, 9_999, 23_456, 77_777)


class Framewise(Adapter):
    """A model that writes tokens or a blank at each frame."""

    longest_clip = 60 * SAMPLE_RATE
    frozen_outputs: FrozenOutputs | None = None

    @property
    @abstractmethod
    def blank(self) -> int: ...

    @abstractmethod
    def _set_blank(self, token: int) -> None: ...

    def keep_frozen_outputs(self, outputs: FrozenOutputs) -> None:
        if is_frozen(self):
            self.frozen_outputs = outputs

    def encode_batch(self, batch: Batch, for_search: bool = False) -> Encoded:
        if self.frozen_outputs and not self.training:
            return self.frozen_outputs.of(batch, super().encode_batch)
        return super().encode_batch(batch, for_search)

    def output_frames(self, samples: Any) -> Any:
        return (samples.clip(SHORTEST) - self.first_frame) // self.hop + 1

    def _build(self, part: hub.Part) -> None:
        """Finds the lengths at which the model gives one more frame. The plan needs that for millions of clips."""
        lengths = range(SHORTEST, SAMPLE_RATE)
        frames = self._frames_of(SHORTEST)
        one_more = lengths[bisect_right(lengths, frames, key=self._frames_of)]
        two_more = lengths[bisect_right(lengths, frames + 1, key=self._frames_of)]
        self.hop = two_more - one_more
        self.first_frame = one_more - frames * self.hop
        if self.output_frames(np.array(_OTHER_LENGTHS)).tolist() != list(map(self._frames_of, _OTHER_LENGTHS)):
            raise ValueError("its frames do not come at a steady rate")

    def _frames_of(self, samples: int) -> int:
        mask = self.clip_featuriser.of_silence(samples).mask
        if mask is None:
            return private_apis.output_frames(self.network, samples)
        return private_apis.output_frames(self.network, int(mask.sum()))

    def _take_vocabulary(self, part: hub.Part) -> bool:
        if not self.config.new_head:
            return super()._take_vocabulary(part)
        old = self.tokenizer_of(part, self.state.adapter)
        change = vocabulary.VocabularyChange(old, self.tokenizer, self.blank, vocabulary.size_of(part.config))
        change.apply_to(self.network, self.vocabulary_axes)
        vocabulary.set_size(part.config, len(self.tokenizer) + 1)
        self._set_blank(len(self.tokenizer))
        return True

    def _export_obstacle(self) -> str | None:
        is_plain = isinstance(self.tokenizer, PretrainedTokenizer) or self.tokenizer.joins_pieces
        if is_plain:
            return None
        return "some of the tokenizer's pieces stand for bytes"

    @property
    def _processor_class(self) -> Any:
        library = hf.transformers()
        return library.PROCESSOR_MAPPING.get(type(self.network.config), library.Wav2Vec2Processor)
