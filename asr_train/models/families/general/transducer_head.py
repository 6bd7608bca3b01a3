"""Our loss and searches, over a pretrained transducer's LSTM predictor and joiner."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.models.heads.transducer.base import Transducer
from asr_train.models.heads.transducer.durations import losses
from asr_train.models.outputs import Encoded, Term
from asr_train.search.beam import Choices, Prefix
from asr_train.search.hotwords import Hotwords
from asr_train.search.transducer import DurationBeam

Joiner = Callable[[Tensor, Tensor], Tensor]  # takes the predictor's and the encoder's states
Memory = tuple[Tensor, Tensor]  # the LSTM's, each [layers, rows, width]

_DURATIONS_TRIED = 2


class _Joined(NamedTuple):
    join: Joiner
    expected: Tensor  # [rows, tokens + 1, width]
    heard: Tensor  # [rows, frames, width]
    classes: int

    def within(self, row: int, frames: slice, positions: slice) -> Tensor:
        return self.join(self.expected[row, positions], self.heard[row, frames, None])

    def at(self, rows: Tensor, frames: Tensor, positions: Tensor) -> Tensor:
        """On a CPU, the gradient of plain indexing would be summed in an order that varies."""
        pairs = (self.expected, positions), (self.heard, frames)
        return self.join(*(each.flatten(0, 1).index_select(0, rows * each.shape[1] + own) for each, own in pairs))


class RecurrentTransducer(Transducer):
    def __init__(self, network: Any, products: float) -> None:
        """`products` is how many multiplications the encoder makes for a sample of audio."""
        config = network.config
        self.predictor = network.decoder
        self.joint = network.joint
        self.products = products
        self.blank = config.blank_token_id
        self.classes = config.vocab_size
        self.most_a_frame = config.max_symbols_per_step
        self.durations = list(getattr(config, "durations", ()))
        if self.durations != sorted(set(self.durations)):
            raise ValueError("its durations do not rise")
        self.joiner_products = sum(weight.numel() for weight in self.joint.parameters())
        # As one block, the joiner is gathered once for a micro-batch, however many pieces each rank has.
        self.joint.forward = partial(_alone_or_within, self.joint.forward)
        self.joint.compiles = False

    def blocks(self) -> list[nn.Module]:
        return [self.joint]

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"transducer": batch.token_lengths.clamp_min(1)}

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        return {"transducer": Term(self.sums(encoded, batch, [row.tokens for row in batch.rows])["transducer"])}

    def sums(self, encoded: Encoded, batch: Batch, transcripts: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        written = batch.padded([[self.blank, *each, self.blank] for each in transcripts], self.blank)
        sizes = torch.stack([encoded.lengths, torch.tensor([len(each) for each in transcripts])], 1)

        def within(join: Joiner, expected: Tensor, heard: Tensor) -> Tensor:
            logits = _Joined(join, expected, heard, self.classes)
            return losses(logits, written[:, 1:], sizes, self.blank, self.durations)

        return {"transducer": self.joint(self._predict(written[:, :-1])[0], encoded.states, within=within)}

    def fits(self, frames: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.asarray(
            tokens <= (frames - 1) * self.most_a_frame if 0 in (self.durations or [0]) else tokens < frames
        )

    def cost(self, frames: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        forward_only = 1 / 3
        return np.asarray(frames * (tokens + 1.0) * forward_only * self.joiner_products / self.products).astype(
            np.int64
        )

    def new_beam(self, size: int | None, hotwords: Hotwords | None = None) -> DurationBeam:
        return DurationBeam(self.blank, size or 1, hotwords, self.most_a_frame)

    def advance(self, beams: Sequence[DurationBeam], encoded: Encoded) -> None:
        """One call of the predictor and one of the joiner serve all hypotheses that are due, in all rows."""
        lengths = encoded.lengths.tolist()
        device = encoded.states.device
        expected, (hidden, cell) = self._predict(torch.full((1, 1), self.blank, device=device))
        predicted = {beams[0].paths[0].prefix.key: (expected[0, 0], hidden[:, 0], cell[:, 0])}
        while due := {row: beam.due for row, beam in enumerate(beams) if beam.frames < lengths[row]}:
            prefixes = [path.prefix for paths in due.values() for path in paths]
            predicted |= self._after([each for each in prefixes if each.key not in predicted], predicted)
            heard = torch.stack([encoded.states[row, path.frame] for row, paths in due.items() for path in paths])
            logits = self.joint(torch.stack([predicted[each.key][0] for each in prefixes]), heard).float()
            choices = beams[0].choices(logits[:, : self.classes].log_softmax(1))
            durations = iter(self._likeliest_durations(logits[:, self.classes :]))
            for row, paths in due.items():
                beams[row].read(list(islice(choices, len(paths))), list(islice(durations, len(paths))), lengths[row])

    def _predict(self, tokens: Tensor, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        embedded = self.predictor.embedding(tokens)
        # cuDNN would move the weights into a buffer of its own, behind a sharding engine's back.
        with torch.backends.cudnn.flags(enabled=False):
            states, memory = self.predictor.lstm(embedded, memory)
        assert memory is not None
        return self.predictor.decoder_projector(states), memory

    def _after(self, prefixes: list[Prefix], known: dict[int, Any]) -> dict[int, Any]:
        """The predictor's output and memory after each one's last token."""
        if not prefixes:
            return {}
        before = [known[each.parent.key] for each in prefixes if each.parent]
        _, hidden, cell = zip(*before, strict=True)
        tokens = torch.tensor([each.context for each in prefixes]).to(cell[0].device, non_blocking=True)
        expected, memory = self._predict(tokens, (torch.stack(hidden, 1), torch.stack(cell, 1)))
        return {each.key: (expected[n, 0], memory[0][:, n], memory[1][:, n]) for n, each in enumerate(prefixes)}

    def _likeliest_durations(self, logits: Tensor) -> list[Choices]:
        if not self.durations:
            return [[(0.0, 0)]] * len(logits)
        scored = (zip(row, self.durations, strict=True) for row in logits.log_softmax(1).tolist())
        return [sorted(row, key=lambda each: -each[0])[:_DURATIONS_TRIED] for row in scored]


def _alone_or_within(
    join: Joiner, *states: Tensor, within: Callable[..., Tensor] | None = None, **named: Any
) -> Tensor:
    if within:
        return within(join, *states)
    return join(*states, **named)
