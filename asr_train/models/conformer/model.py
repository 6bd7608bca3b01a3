"""Features, encoder, CTC head and optional decoder, behind the model contract."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.audio.features import Lengths, filterbanks, frame_count, normalised
from asr_train.audio.specaugment import spec_augment
from asr_train.core.batch import Batch
from asr_train.models.conformer.config import ConformerConfig
from asr_train.models.conformer.decoder import Decoder
from asr_train.models.conformer.encoder import Encoder
from asr_train.models.contract import Recogniser, Term, ctc_sums
from asr_train.text.tokenizers import Tokenizer

IGNORED = -100


class Conformer(Recogniser):
    config_class = ConformerConfig
    vocabulary_weights = ("ctc", "decoder.embedding", "decoder.output")
    config: ConformerConfig

    def __init__(self, config: ConformerConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.blank = self.boundary = len(tokenizer)  # one class more: CTC's blank, and the decoder's start and end
        self.encoder = Encoder(config)
        self.ctc = nn.Linear(config.width, len(tokenizer) + 1)
        self.decoder = Decoder(config, len(tokenizer) + 1) if config.decoder_layers else None

    def blocks(self) -> list[nn.Module]:
        return [*self.encoder.layers, *(self.decoder.layers if self.decoder else ())]

    @property
    def skips_parameters(self) -> bool:
        return self.config.layer_drop > 0

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.asarray(self._output_frames(samples) >= np.maximum(tokens + repeats, 1))

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        tokens = batch.token_lengths
        # An empty transcript counts as one token: its frames must all be blank, which is something to learn.
        return {"ctc": tokens.clamp_min(1)} | ({"attention": tokens + 1} if self.decoder else {})

    def losses(self, batch: Batch) -> dict[str, Term]:
        states, mask = self._encode(batch)
        sums = ctc_sums(self._ctc_scores(states), self._output_frames(batch.lengths), batch, self.blank)
        terms = {"ctc": Term(sums, self.config.ctc_weight)}
        if self.decoder:
            inputs = batch.padded([[self.boundary, *row.tokens] for row in batch.rows], self.boundary)
            targets = batch.padded([[*row.tokens, self.boundary] for row in batch.rows], IGNORED)
            logits = self.decoder(inputs, states, mask).float().flatten(0, 1)
            smoothing = self.config.label_smoothing
            each = F.cross_entropy(logits, targets.flatten(), reduction="none", label_smoothing=smoothing)
            terms["attention"] = Term(each.view_as(targets).sum(1), 1 - self.config.ctc_weight)
        return terms

    def ctc_scores(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._ctc_scores(self._encode(batch)[0]), self._output_frames(batch.lengths)

    def _encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        frames = frame_count(batch.lengths)
        on_device = batch.on_device(frames)
        features = normalised(filterbanks(batch.waveforms, self.config.mel_bins), on_device)
        if self.training:
            features = spec_augment(features, frames, [row.seed for row in batch.rows], self.config.specaugment)
        return self.encoder(features, on_device)

    def _ctc_scores(self, states: Tensor) -> Tensor:
        return self.ctc(states).float().log_softmax(-1)

    def _output_frames(self, samples: Lengths) -> Lengths:
        return -(-frame_count(samples) // self.config.subsampling)
