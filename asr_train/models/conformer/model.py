"""Features, encoder, CTC head and optional decoder, behind the model contract."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from asr_train.audio.features import Lengths, filterbanks, frame_count, normalised
from asr_train.audio.specaugment import spec_augment
from asr_train.core.batch import Batch
from asr_train.models.conformer.config import ConformerConfig
from asr_train.models.conformer.decoder import Decoder
from asr_train.models.conformer.encoder import Encoder
from asr_train.models.conformer.layers import Cache
from asr_train.models.contract import Generation, Predictions, Recogniser, Term, ctc_sums, token_sums
from asr_train.text.tokenizers import Tokenizer


class Conformer(Recogniser):
    config_class = ConformerConfig
    vocabulary_weights = ("ctc", "decoder.embedding", "decoder.output")
    config: ConformerConfig

    def __init__(self, config: ConformerConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.blank = self.end = len(tokenizer)  # one class more: CTC's blank, and the decoder's start and end
        self.encoder, self.width = Encoder(config), config.width
        self.ctc = nn.Linear(config.width, len(tokenizer) + 1)
        self.decoder = Decoder(config, len(tokenizer) + 1) if config.decoder_layers else None

    def blocks(self) -> list[nn.Module]:
        return [self.encoder.subsampling, *self.encoder.layers, *(self.decoder.layers if self.decoder else ())]

    @property
    def skips_parameters(self) -> bool:
        return self.config.layer_drop > 0 or self.config.experts > 1

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.asarray(self.output_frames(samples) >= np.maximum(tokens + repeats, 1))

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        tokens = batch.token_lengths
        # An empty transcript counts as one token: its frames must all be blank, which is something to learn.
        counts = {"ctc": tokens.clamp_min(1)} | ({"attention": tokens + 1} if self.decoder else {})
        counts |= {"consistency": counts["ctc"]} if self.config.consistency_weight else {}
        return counts | ({"balance": self.output_frames(batch.lengths)} if self.config.experts > 1 else {})

    def losses(self, batch: Batch) -> dict[str, Term]:
        config, views = self.config, 2 if self.training and self.config.consistency_weight else 1
        every_state, mask, balance = self._encode(batch, views)
        every_score, frames = self._ctc_scores(every_state), self.output_frames(batch.lengths)
        transcripts = [row.tokens for row in batch.rows] * views
        sums = ctc_sums(every_score, frames.repeat(views), batch, self.blank, transcripts).view(views, -1).mean(0)
        states, scores, mask, balance = (each[: len(frames)] for each in (every_state, every_score, mask, balance))
        terms = {"ctc": Term(sums, config.ctc_weight, Predictions(scores, frames))}
        if config.consistency_weight:  # CR-CTC (Yao et al., 2024): each view is drawn to the other's fixed prediction
            other = every_score.detach().roll(len(frames), 0)
            divergences = nn.functional.kl_div(every_score, other, reduction="none", log_target=True).sum(2)
            terms["consistency"] = Term(
                (divergences.unflatten(0, (views, -1)).mean(0) * mask).sum(1), config.consistency_weight
            )
        if self.decoder:
            targets = [[*row.tokens, self.end] for row in batch.rows]
            logits = self._token_logits(batch, targets, states, mask)
            sums = token_sums(logits, targets, batch, self.config.label_smoothing)
            terms["attention"] = Term(sums, 1 - self.config.ctc_weight, Predictions(logits, batch.token_lengths + 1))
        if self.config.experts > 1:
            terms["balance"] = Term(balance, self.config.balance_weight)
        return terms

    def ctc_scores(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._ctc_scores(self.encode(batch)), self.output_frames(batch.lengths)

    @property
    def generates(self) -> bool:
        return self.decoder is not None

    def start_generation(self, batch: Batch) -> Generation:
        assert self.decoder is not None
        (memory, mask, _), decoder = self._encode(batch), self.decoder
        cache: Cache = {}

        def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
            nonlocal mask
            if parents is not None:
                cache.update({layer: [each[parents] for each in stored] for layer, stored in cache.items()})
                mask = mask[parents]
            return decoder(tokens[:, None], memory, mask, cache)[:, 0].float()

        first = advance(batch.padded([[self.end]] * len(batch.rows), 0)[:, 0], None)
        return Generation(first, advance, self.end, self.output_frames(batch.lengths).tolist())

    start_sampling = start_generation

    def token_logits(self, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        states, mask, _ = self._encode(batch)
        return self._token_logits(batch, targets, batch.repeated(states, owners), batch.repeated(mask, owners))

    def head_weights(self, head: str) -> list[str]:
        return [head] if self.decoder else []

    def encode(self, batch: Batch) -> Tensor:
        return self._encode(batch)[0]

    def keep_encoder_only(self) -> None:
        del self.ctc
        self.decoder = None

    def _encode(self, batch: Batch, views: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        """With several views, the batch comes that many times, each with its own SpecAugment."""
        frames = frame_count(batch.lengths)
        on_device = batch.on_device(frames)
        features = filterbanks(batch.waveforms, self.config.mel_bins)
        features = normalised(features, on_device, self.config.normalise_each_bin)
        if self.training:
            seeds, config = [row.seed for row in batch.rows], self.config.specaugment
            features = torch.cat([spec_augment(features, frames, seeds, config, view) for view in range(views)])
        return self.encoder(features, on_device.repeat(views))

    def _token_logits(self, batch: Batch, targets: list[list[int]], states: Tensor, mask: Tensor) -> Tensor:
        assert self.decoder is not None
        return self.decoder(batch.padded([[self.end, *each[:-1]] for each in targets], self.end), states, mask)

    def _ctc_scores(self, states: Tensor) -> Tensor:
        return self.ctc(states).float().log_softmax(-1)

    def output_frames(self, samples: Lengths) -> Lengths:
        return -(-frame_count(samples) // self.config.subsampling)
