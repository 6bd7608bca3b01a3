"""Our transducer: its stateless predictor, its joiner and their losses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.models.config import TransducerConfig
from asr_train.models.heads.transducer.base import Transducer
from asr_train.models.heads.transducer.lattice import Lattice, arc_scores, band, simple_scores
from asr_train.models.layers import Dropout
from asr_train.models.outputs import Encoded, Term

_BLANKS_A_TOKEN = 5
_PRODUCTS_A_NODE = 4_000  # a node of the lattice takes about as long as this many of the encoder's multiplications


class TransducerHead(nn.Module, Transducer):
    """A transducer with a stateless predictor. Its last class is the blank, which also pads the first contexts."""

    vocabulary_weights = tuple(
        f"transducer.{name}" for name in ("embedding", "output", "simple_encoder", "simple_predictor")
    )

    def __init__(
        self, config: TransducerConfig, width: int, classes: int, coefficient: float, dropout: float, products: float
    ) -> None:
        """`products` is how many multiplications the encoder makes for a sample of audio."""
        super().__init__()
        self.config = config
        self.classes = classes
        self.blank = classes - 1
        self.context = config.context
        self.coefficient = coefficient
        self.products = products
        self.embedding = nn.Embedding(classes, config.width)
        self.dropout = Dropout(dropout)
        self.mix = nn.Linear(config.context * config.width, config.width)
        self.from_encoder = nn.Linear(width, config.width)
        self.from_predictor = nn.Linear(config.width, config.width)
        self.output = nn.Linear(config.width, classes)
        if config.prune_range:
            self.simple_encoder = nn.Linear(width, classes)
            self.simple_predictor = nn.Linear(config.width, classes)
        # Most frames are blank. An encoder that must first learn that takes twice as long to align.
        blank_bias = math.log(_BLANKS_A_TOKEN * classes)
        nn.init.constant_(self.output.bias[-1:], blank_bias)
        if config.prune_range:
            nn.init.constant_(self.simple_encoder.bias[-1:], blank_bias)
        nn.init.normal_(self.embedding.weight, std=0.1)  # so that the predictor does not drown the audio at first

    def predict(self, contexts: Tensor) -> Tensor:
        """[..., context] of tokens -> [..., width]"""
        predicted = self.dropout(F.relu(self.mix(self.embedding(contexts).flatten(-2))))
        if self.training and self.config.predictor_drop:
            return predicted * (torch.rand_like(predicted[..., :1]) >= self.config.predictor_drop)
        return predicted

    def project(self, states: Tensor) -> Tensor:
        return self.from_encoder(states)

    def predict_step(self, contexts: Tensor, states: Sequence[Any]) -> tuple[Tensor, Sequence[Any]]:
        return self.from_predictor(self.predict(contexts)), states

    def join(self, encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
        """The outputs of `from_encoder` and `from_predictor` -> logits"""
        return self.output((encoder_out + predictor_out).tanh_())

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        tokens = batch.token_lengths.clamp_min(1)
        if self.config.prune_range:
            return {"transducer": tokens, "simple": tokens}
        return {"transducer": tokens}

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        views = len(encoded.states) // len(batch.rows)
        sums = self.sums(encoded, batch, [row.tokens for row in batch.rows] * views)
        warm = 1.0
        if self.training and self.config.warmup_steps and self.config.prune_range:
            warm = min(batch.step / self.config.warmup_steps, 1)
        weights = {"transducer": 0.1 + 0.9 * warm, "simple": 1 - 0.5 * warm}  # the band means little at first
        by_row = {name: each.view(views, -1).mean(0) for name, each in sums.items()}
        return {name: Term(each, self.coefficient * weights[name]) for name, each in by_row.items()}

    def sums(self, encoded: Encoded, batch: Batch, transcripts: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """[rows] of negative log-likelihoods, by the joiner and, if it is pruned, by the simple one."""
        context = self.config.context
        tokens = torch.tensor([len(each) for each in transcripts])
        lattice = Lattice(batch.on_device(encoded.lengths), batch.on_device(tokens), self.config.one_token_a_frame)
        padded = batch.padded([[self.blank] * context + [*each, self.blank] for each in transcripts], self.blank)
        predicted = self.predict(padded[:, :-1].unfold(1, context, 1))
        targets = padded[:, context:]
        encoder_out = self.from_encoder(encoded.states)[:, :, None]  # [rows, frames, 1, width]
        predictor_out = self.from_predictor(predicted)  # [rows, tokens + 1, width]
        rows, positions = targets.shape
        sums = {}
        if self.config.prune_range:
            encoder_logits = self.simple_encoder(encoded.states)
            blanks, labels = simple_scores(encoder_logits, self.simple_predictor(predicted), targets, self.blank)
            sums["simple"], visits = lattice.losses(blanks, labels)
            places = band(visits, lattice, self.config.prune_range)
            firsts = positions * torch.arange(rows, device=places.device)[:, None, None]
            in_band = predictor_out.flatten(0, 1).index_select(0, (firsts + places).flatten())
            predictor_out = in_band.unflatten(0, places.shape)
        else:
            places = torch.arange(positions, device=targets.device).expand(rows, encoder_out.shape[1], -1)
            predictor_out = predictor_out[:, None]
        blanks, labels = arc_scores(self.join(encoder_out, predictor_out), targets, places, self.blank)
        return {"transducer": lattice.losses(blanks, labels)[0]} | sums

    def fits(self, frames: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        """A search writes at most one token a frame, as sherpa-onnx does."""
        return np.asarray(frames >= np.maximum(tokens, 1))

    def cost(self, frames: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        positions = tokens.astype(np.int64) + 1
        joined = np.minimum(positions, self.config.prune_range or positions)
        products = joined * self.config.width * self.classes + positions * (self.classes + _PRODUCTS_A_NODE)
        return np.asarray(frames * products / self.products).astype(np.int64)
