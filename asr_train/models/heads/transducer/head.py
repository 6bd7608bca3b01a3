"""The predictor, the joiner, and their losses and searches."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.models.heads.base import Search
from asr_train.models.heads.transducer import pruning
from asr_train.models.heads.transducer.base import Transducer
from asr_train.models.heads.transducer.config import TransducerConfig
from asr_train.models.heads.transducer.lattice import Lattice
from asr_train.models.layers import Dropout
from asr_train.models.outputs import Encoded, Term
from asr_train.search.hotwords import Hotwords
from asr_train.search.hypothesis import BeamSettings
from asr_train.search.language_model import LexiconBeam
from asr_train.search.lexicon import Lexicon
from asr_train.search.transducer import TransducerBeam
from asr_train.text.tokenizers import Tokenizer

_BLANKS_A_TOKEN = 5
_PRODUCTS_A_NODE = 4_000  # a node of the lattice takes about as long as this many of the encoder's multiplications


class TransducerHead(nn.Module, Transducer):
    """The last class is the blank, which also stands for the tokens before the first."""

    vocabulary_weights = tuple(
        f"transducer.{name}" for name in ("embedding", "output", "simple_encoder", "simple_predictor")
    )

    def __init__(
        self, config: TransducerConfig, width: int, classes: int, coefficient: float, dropout: float, products: float
    ) -> None:
        """`products` is how many multiplications the encoder makes for a sample of audio."""
        super().__init__()
        self.config = config
        self.blank = classes - 1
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
        for layer in (self.output, self.simple_encoder) if config.prune_range else (self.output,):
            nn.init.constant_(layer.bias[-1:], math.log(_BLANKS_A_TOKEN * classes))
        nn.init.normal_(self.embedding.weight, std=0.1)  # so that the predictor does not drown the audio at first

    def predict(self, contexts: Tensor) -> Tensor:
        """[..., context] of tokens -> [..., width]"""
        predicted = self.dropout(F.relu(self.mix(self.embedding(contexts).flatten(-2))))
        if self.training and self.config.predictor_drop:
            return predicted * (torch.rand_like(predicted[..., :1]) >= self.config.predictor_drop)
        return predicted

    def join(self, heard: Tensor, expected: Tensor) -> Tensor:
        """The outputs of `from_encoder` and `from_predictor` -> logits"""
        return self.output((heard + expected).tanh_())

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        tokens = batch.token_lengths.clamp_min(1)
        return {"transducer": tokens} | ({"simple": tokens} if self.config.prune_range else {})

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        views = len(encoded.states) // len(batch.rows)
        sums = self.sums(encoded, batch, [row.tokens for row in batch.rows] * views)
        steps = self.config.warmup_steps
        warm = min(batch.step / steps, 1) if self.training and steps and "simple" in sums else 1
        weights = {"transducer": 0.1 + 0.9 * warm, "simple": 1 - 0.5 * warm}  # the band means little at first
        by_row = {name: each.view(views, -1).mean(0) for name, each in sums.items()}
        return {name: Term(each, self.coefficient * weights[name]) for name, each in by_row.items()}

    def sums(self, encoded: Encoded, batch: Batch, transcripts: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        """[rows] of negative log-likelihoods, by the joiner and, if it is pruned, by the simple one."""
        context = self.config.context
        tokens = torch.tensor([len(each) for each in transcripts])
        lattice = Lattice(batch.on_device(encoded.lengths), batch.on_device(tokens), self.config.one_token_a_frame)
        written = batch.padded([[*[self.blank] * context, *each, self.blank] for each in transcripts], self.blank)
        predicted = self.predict(written[:, :-1].unfold(1, context, 1))
        targets = written[:, context:]
        heard = self.from_encoder(encoded.states)[:, :, None]
        expected = self.from_predictor(predicted)
        rows = len(targets)
        positions = targets.shape[1]
        sums = {}
        if self.config.prune_range:
            logits = self.simple_encoder(encoded.states), self.simple_predictor(predicted)
            sums["simple"], visits = lattice.losses(*pruning.simple_scores(*logits, targets, self.blank))
            places = pruning.band(visits, lattice, self.config.prune_range)
            firsts = positions * torch.arange(rows, device=places.device)[:, None, None]
            expected = expected.flatten(0, 1).index_select(0, (firsts + places).flatten()).unflatten(0, places.shape)
        else:
            places = torch.arange(positions, device=targets.device).expand(rows, heard.shape[1], -1)
            expected = expected[:, None]
        scores = pruning.arc_scores(self.join(heard, expected), targets, places, self.blank)
        return {"transducer": lattice.losses(*scores)[0]} | sums

    def fits(self, frames: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        """A search writes at most one token a frame, as sherpa-onnx does."""
        return np.asarray(frames >= np.maximum(tokens, 1))

    def cost(self, frames: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        classes = self.blank + 1
        positions = tokens.astype(np.int64) + 1
        joined = np.minimum(positions, self.config.prune_range or positions)
        products = joined * self.config.width * classes + positions * (classes + _PRODUCTS_A_NODE)
        return np.asarray(frames * products / self.products).astype(np.int64)

    def new_beam(self, size: int | None, hotwords: Hotwords | None = None) -> TransducerBeam:
        return TransducerBeam(self.blank, size or 1, hotwords, self.config.context)

    def beam_search(self, settings: BeamSettings, tokenizer: Tokenizer) -> Search:
        if not settings.lm:
            return super().beam_search(settings, tokenizer)
        return partial(self.search, partial(LexiconBeam, Lexicon(settings, tokenizer), self.blank, self.config.context))

    def advance(self, beams: Sequence[TransducerBeam | LexiconBeam], encoded: Encoded) -> None:
        """One call of the joiner for each frame serves all hypotheses of all rows."""
        heard = self.from_encoder(encoded.states)
        lengths = encoded.lengths.tolist()
        for frame in range(max(lengths)):
            rows = [row for row, length in enumerate(lengths) if frame < length]
            paths = [(row, *path.prefix.context) for row in rows for path in beams[row].paths]
            numbers = torch.tensor(paths).to(heard.device, non_blocking=True)
            logits = self.join(heard[numbers[:, 0], frame], self.from_predictor(self.predict(numbers[:, 1:])))
            choices = beams[0].choices(logits.float().log_softmax(1))
            for row in rows:
                beams[row].read(list(islice(choices, len(beams[row].paths))))
