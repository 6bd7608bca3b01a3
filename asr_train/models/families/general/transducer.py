"""Parakeet's RNN-T and TDT models and their like, with our loss and search over their LSTM predictor and joiner."""

import inspect
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models import hub
from asr_train.models.families.general.features import ClipInputs
from asr_train.models.families.general.framewise import Framewise
from asr_train.models.heads.base import Head
from asr_train.models.heads.transducer.base import Transducer
from asr_train.models.heads.transducer.durations import losses
from asr_train.models.outputs import Encoded, Term
from asr_train.text.pretrained_tokenizer import as_stock

Joiner = Callable[[Tensor, Tensor], Tensor]  # takes the predictor's and the encoder's states
Memory = tuple[Tensor, Tensor]  # the LSTM's, each [layers, rows, width]

_CUDNN_FLAGS = threading.Lock()  # they are the process's, and two threads would restore each other's values


class _Joined(NamedTuple):
    """The joiner's logits over a batch's lattices, computed where the loss asks for them."""

    join: Joiner
    predictor_out: Tensor  # [rows, tokens + 1, width]
    encoder_out: Tensor  # [rows, frames, width]
    classes: int

    def within(self, row: int, frames: slice, positions: slice) -> Tensor:
        return self.join(self.predictor_out[row, positions], self.encoder_out[row, frames, None])

    def at(self, rows: Tensor, frames: Tensor, positions: Tensor) -> Tensor:
        return self.join(_select(self.predictor_out, rows, positions), _select(self.encoder_out, rows, frames))


class RecurrentTransducer(Transducer):
    """An RNN-T or TDT head. Its weights are those in the transformers model `network`."""

    uses_cudnn = False
    takes_lexicon = False  # a lexicon merges paths by their last tokens, and the LSTM remembers all of them

    def __init__(self, network: Any, products: float) -> None:
        """`products` is how many multiplications the encoder makes for a sample of audio."""
        config = network.config
        self.predictor = network.decoder
        self.joint = network.joint
        self.products = products
        self.blank = config.blank_token_id
        self.classes = config.vocab_size
        self.most_tokens_a_frame = config.max_symbols_per_step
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
        padded = batch.padded([[self.blank, *each, self.blank] for each in transcripts], self.blank)
        sizes = torch.stack([encoded.lengths, torch.tensor([len(each) for each in transcripts])], 1)

        def within(join: Joiner, predictor_out: Tensor, encoder_out: Tensor) -> Tensor:
            logits = _Joined(join, predictor_out, encoder_out, self.classes)
            return losses(logits, padded[:, 1:], sizes, self.blank, self.durations)

        predictor_out, _ = self._predict(padded[:, :-1])
        return {"transducer": self.joint(predictor_out, encoded.states, within=within)}

    def fits(self, frames: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        each_token_takes_a_frame = self.durations and 0 not in self.durations
        if each_token_takes_a_frame:
            return np.asarray(tokens < frames)
        return np.asarray(tokens <= (frames - 1) * self.most_tokens_a_frame)

    def cost(self, frames: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        forward_only = 1 / 3
        samples = frames * (tokens + 1.0) * forward_only * self.joiner_products / self.products
        return np.asarray(samples).astype(np.int64)

    def predict_step(self, contexts: Tensor, states: Sequence[Any]) -> tuple[Tensor, Sequence[Any]]:
        """A path's state is the LSTM's hidden and cell state, as [2, layers, width]."""
        memory = None
        known = next((state for state in states if state is not None), None)
        if known is not None:
            hidden, cell = torch.stack([torch.zeros_like(known) if state is None else state for state in states], 2)
            memory = (hidden, cell)
        predictor_out, memory = self._predict(contexts, memory)
        return predictor_out[:, 0], torch.stack(memory).unbind(2)

    def join(self, encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
        return self.joint(predictor_out, encoder_out)

    def _predict(self, tokens: Tensor, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        """[rows, positions] of tokens -> [rows, positions, width], and the LSTM's memory after them."""
        embedded = self.predictor.embedding(tokens)
        if self.uses_cudnn:
            with torch.autocast("cuda", enabled=False):  # which would choose fp16, whatever the run's precision
                states, new_memory = self.predictor.lstm(embedded.float(), memory)
        else:
            with _CUDNN_FLAGS, torch.backends.cudnn.flags(enabled=False):
                states, new_memory = self.predictor.lstm(embedded, memory)
        return self.predictor.decoder_projector(states), new_memory


def _select(states: Tensor, rows: Tensor, places: Tensor) -> Tensor:
    """states[rows, places]. On a CPU, the gradient of plain indexing would be summed in an order that varies."""
    return states.flatten(0, 1).index_select(0, rows * states.shape[1] + places)


def _alone_or_within(
    join: Joiner, *states: Tensor, within: Callable[..., Tensor] | None = None, **named: Any
) -> Tensor:
    """The joiner's `forward`. Given `within`, it lends itself to that function for any number of calls."""
    if within:
        return within(join, *states)
    return join(*states, **named)


class PretrainedTransducer(Framewise):
    auto_classes = ("AutoModelForTDT", "AutoModelForRNNT")

    @property
    def blank(self) -> int:
        return int(self.network.config.blank_token_id)

    @property
    def speech_encoder(self) -> nn.Module:
        return self.network.get_encoder()

    def named_heads(self) -> dict[str, Head]:
        return {"transducer": self.head}

    def blocks(self) -> list[nn.Module]:
        return [*self.layers, *self.head.blocks()]

    def hold_whole_weights(self) -> None:
        """cuDNN moves the LSTM's weights into one buffer, which it must not do behind an engine's back."""
        lstm = self.head.predictor.lstm
        if all(
            torch.backends.cudnn.is_acceptable(weight) and weight.dtype == torch.float32 for weight in lstm.parameters()
        ):
            lstm.flatten_parameters()
            self.head.uses_cudnn = True

    def stock_inputs(self, clip: ClipInputs, tokens: Sequence[int]) -> tuple[dict[str, Tensor], Tensor]:
        inputs = torch.tensor([[self.blank, *tokens]])
        return {"decoder_input_ids": inputs}, inputs[:, 1:]

    def _build(self, part: hub.Part) -> None:
        super()._build(part)
        self.head = RecurrentTransducer(self.network, self.products_a_sample(self.speech_encoder))
        self.head.frame_seconds = self.hop / SAMPLE_RATE
        if self.config.new_head:  # it is a language model of the old tokens
            self.network.decoder.requires_grad_(True)
        if self.state.new_rows:  # stock decoding must not take a duration for a token
            classes = part.config.vocab_size
            generation = self.network.generation_config
            generation.suppress_tokens = [classes + place for place in range(len(self.head.durations))] or None

    def _states(self, inputs: dict[str, Tensor], clips: Sequence[ClipInputs]) -> tuple[Tensor, Tensor]:
        frames = self.output_frames(torch.tensor([clip.samples for clip in clips]))
        return self.network.get_audio_features(**inputs).pooler_output, frames

    def _set_blank(self, token: int) -> None:
        config = self.network.config
        generation = self.network.generation_config
        config.blank_token_id = token
        config.pad_token_id = token
        generation.decoder_start_token_id = token
        generation.pad_token_id = token
        generation.eos_token_id = None

    def _save_processor(self, folder: Path) -> None:
        tokenizer = as_stock(self.tokenizer, "<blank>")
        self._processor_class(self.extractor, tokenizer, **self._processor_options()).save_pretrained(folder)

    def _processor_options(self) -> dict[str, Any]:
        if "decoder_type" not in inspect.signature(self._processor_class).parameters:
            return {}
        return {"decoder_type": "tdt" if self.head.durations else "rnnt"}
