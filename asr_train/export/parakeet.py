"""Parakeet's graphs with the inputs and outputs of NeMo's own export, which sherpa-onnx and onnx-asr both take."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asr_train.core.batch import Batch, length_mask
from asr_train.export.base import ExportRequest
from asr_train.export.sherpa_features import FromSherpa
from asr_train.export.tracing import GraphWriter
from asr_train.models.contract import Recogniser
from asr_train.models.families.general.features import joined
from asr_train.models.families.general.framewise import Framewise
from asr_train.models.peft_adapters import merge_lora
from asr_train.search.banning import without_tokens
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_STATES = ("input_states_1", "input_states_2")
_NEXT_STATES = ("output_states_1", "output_states_2")


def is_parakeet(model: Recogniser) -> bool:
    return isinstance(model, Framewise) and model.network.config.model_type.startswith("parakeet")


def as_parakeet(model: Recogniser) -> Framewise:
    assert isinstance(model, Framewise)
    return model


def classes_of(model: Framewise) -> Tensor:
    """Our number of each class of NeMo's, in which the blank comes last even if the vocabulary has grown."""
    count = model.network.config.vocab_size
    return torch.tensor([*range(model.blank), *range(model.blank + 1, count), model.blank])


def runtime_obstacle(model: Framewise) -> str | None:
    """Says why the runtimes of these graphs would not decode as the model does."""
    durations = list(getattr(model.network.config, "durations", ()))
    if durations != list(range(len(durations))):
        return "it takes only the durations 0, 1, 2 and so on"
    extractor = model.extractor
    if (extractor.hop_length, extractor.win_length, extractor.n_fft, extractor.preemphasis) != (160, 400, 512, 0.97):
        return "it computes only NeMo's usual features"
    stock = model.transformers_export()
    return stock and stock.obstacle


def warn_of_the_script(request: ExportRequest) -> None:
    model = request.model
    if not request.options.language and model.foreign_tokens(model.default_language):
        logger.warning(
            "The model leans to the script of its language, %s, and this runtime cannot. The export may write unclear "
            "speech in another script. For a Parakeet in sherpa and onnx-asr, --language forbids all others.",
            model.default_language,
        )


def write_symbols(tokenizer: Tokenizer, classes: Tensor, blank: int, path: Path) -> None:
    """Writes a line with the text and the number of each class."""
    pieces = tokenizer.pieces()
    symbols = ["<blk>" if token == blank else pieces[token].replace(" ", "▁") for token in classes.tolist()]
    path.write_text("".join(f"{symbol} {number}\n" for number, symbol in enumerate(symbols)), encoding="utf-8")


class ParakeetGraphs(GraphWriter):
    def __init__(self, request: ExportRequest, folder: Path, extra: str) -> None:
        super().__init__(folder, extra, request.options.int8)
        self.model = as_parakeet(request.model)
        self.config = self.model.network.config
        self.is_transducer = request.head == "transducer"
        self.has_durations = bool(getattr(self.config, "durations", ()))
        self.classes = classes_of(self.model)
        self.banned = self.model.foreign_tokens(request.options.language)
        warn_of_the_script(request)
        merge_lora(self.model)
        self._random = torch.Generator().manual_seed(0)

    def write_encoder(
        self, name: str, metadata: dict[str, Any] | None = None, front_end: FromSherpa | None = None
    ) -> None:
        """Without a `front_end`, the graph takes the model's own features."""

        def features(batch: Batch) -> dict[str, Tensor]:
            clips = self.model.clips_of(batch)
            frames = joined([clip.audio["attention_mask"] for clip in clips]).sum(1)
            if front_end:
                return {"audio_signal": front_end.example(batch.waveforms), "length": frames}
            padded = joined([clip.audio["input_features"] for clip in clips])
            return {"audio_signal": padded.mT.contiguous(), "length": frames}

        if self.is_transducer:
            encoder = _Encoder(self, front_end)
            self.write(name, encoder, features, [(0, 2), (0,)], ["outputs", "encoded_lengths"], metadata)
        else:
            self.write(name, _WithCtc(self, front_end), features, [(0, 2), (0,)], ["logprobs"], metadata)

    def write_predictor(self, name: str) -> None:
        outputs = ["outputs", "prednet_lengths", *_NEXT_STATES]
        self.write(name, _Predictor(self), self._predictor_inputs, [(0,), (0,), (1,), (1,)], outputs)

    def write_joiner(self, name: str) -> None:
        def inputs(batch: Batch) -> dict[str, Tensor]:
            return {"encoder_outputs": self._frame(batch), "decoder_outputs": self._frame(batch)}

        self.write(name, _Joiner(self), inputs, [(0,), (0,)], ["outputs"])

    def write_predictor_with_joiner(self, name: str) -> None:
        def inputs(batch: Batch) -> dict[str, Tensor]:
            return {"encoder_outputs": self._frame(batch)} | self._predictor_inputs(batch)

        outputs = ["outputs", "prednet_lengths", *_NEXT_STATES]
        self.write(name, _PredictorWithJoiner(self), inputs, [(0,), (0,), (0,), (1,), (1,)], outputs)

    def _frame(self, batch: Batch) -> Tensor:
        return torch.randn(len(batch.rows), self.config.decoder_hidden_size, 1, generator=self._random)

    def _predictor_inputs(self, batch: Batch) -> dict[str, Tensor]:
        rows = len(batch.rows)
        shape = (self.config.num_decoder_layers, rows, self.config.decoder_hidden_size)
        tokens = torch.randint(len(self.classes), (rows, 1), generator=self._random, dtype=torch.int32)
        states = {name: torch.randn(shape, generator=self._random) / 4 for name in _STATES}
        return {"targets": tokens, "target_length": torch.ones(rows, dtype=torch.int32), **states}


class _Graph(nn.Module):
    def __init__(self, graphs: ParakeetGraphs) -> None:
        super().__init__()
        self.network = graphs.model.network
        self.classes = graphs.classes
        self.blank = graphs.model.blank
        self.banned = graphs.banned

    def in_their_order(self, logits: Tensor) -> Tensor:
        """[..., classes] -> log-probabilities"""
        return without_tokens(logits.log_softmax(-1), self.banned, self.blank).index_select(-1, self.classes)


def _with_a_mask(features: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    return features, length_mask(frames, features.shape[2])


class _OfFeatures(_Graph):
    def __init__(self, graphs: ParakeetGraphs, front_end: FromSherpa | None) -> None:
        super().__init__(graphs)
        self.front_end = front_end or _with_a_mask


class _Encoder(_OfFeatures):
    def forward(self, features: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, bins, frames] -> [rows, width, frames], as the joiner takes them"""
        features, mask = self.front_end(features, frames)
        encoded = self.network.encoder(features.mT, mask)
        return self.network.encoder_projector(encoded.last_hidden_state).mT, encoded.attention_mask.sum(1)


class _WithCtc(_OfFeatures):
    def forward(self, features: Tensor, frames: Tensor) -> Tensor:
        features, mask = self.front_end(features, frames)
        return self.in_their_order(self.network(input_features=features.mT, attention_mask=mask).logits)


class _Predictor(_Graph):
    def forward(self, tokens: Tensor, lengths: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
        """One step, for [rows, 1] of tokens. The states are [layers, rows, width]."""
        predictor = self.network.decoder
        states = predictor.embedding(self.classes[tokens[:, 0].long()])
        next_hidden = []
        next_cell = []
        for layer, weights in enumerate(predictor.lstm.all_weights):
            states, memory = torch.lstm_cell(states, (hidden[layer], cell[layer]), *weights)
            next_hidden.append(states)
            next_cell.append(memory)
        output = predictor.decoder_projector(states)[:, :, None]
        return output, lengths + 0, torch.stack(next_hidden), torch.stack(next_cell)


class _Joiner(_Graph):
    def forward(self, encoder_out: Tensor, predictor_out: Tensor) -> Tensor:
        """Each [rows, width, 1] -> [rows, 1, 1, classes and durations]"""
        logits = self.network.joint(predictor_out.mT, encoder_out.mT)
        count = len(self.classes)
        outputs = [self.in_their_order(logits[..., :count])]
        if logits.shape[2] > count:
            outputs.append(logits[..., count:])
        return torch.cat(outputs, 2)[:, None]


class _PredictorWithJoiner(nn.Module):
    def __init__(self, graphs: ParakeetGraphs) -> None:
        super().__init__()
        self.predictor = _Predictor(graphs)
        self.joiner = _Joiner(graphs)

    def forward(
        self, frame: Tensor, tokens: Tensor, lengths: Tensor, hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, ...]:
        predictor_out, *rest = self.predictor(tokens, lengths, hidden, cell)
        return self.joiner(frame, predictor_out), *rest
