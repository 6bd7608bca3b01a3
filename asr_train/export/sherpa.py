"""Writes a folder for unmodified sherpa-onnx."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr_train.audio.features import HOP, SHERPA_OFFSET
from asr_train.audio.probe import probe
from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.export import sherpa_graphs as graphs
from asr_train.export.base import Exporter, ExportRequest, Written
from asr_train.export.nemotron import write_nemotron
from asr_train.export.parakeet import ParakeetGraphs, as_parakeet, is_parakeet, runtime_obstacle, write_symbols
from asr_train.export.sherpa_pretrained import write_parakeet, write_whisper
from asr_train.export.tracing import GraphWriter, Inputs
from asr_train.export.whisper import whisper_obstacle
from asr_train.export.whisper_graphs import WhisperGraphs
from asr_train.inference.config import DecodingConfig
from asr_train.inference.transcriber import Transcriber
from asr_train.models.chunks import CLOSING_SILENCE
from asr_train.models.contract import Recogniser
from asr_train.models.families.general.nemotron import Nemotron
from asr_train.models.families.whisper.model import Whisper
from asr_train.models.heads.ctc import Ctc
from asr_train.models.heads.transducer.base import Transducer
from asr_train.models.heads.transducer.head import TransducerHead
from asr_train.search.hotwords import Hotwords
from asr_train.storage.writing import write_json
from asr_train.text.scripts import is_a_word
from asr_train.text.tokenizers import SentencePieceTokenizer, Tokenizer

logger = logging.getLogger(__name__)

_KALDI_BINS = 80


class SherpaExporter(Exporter):
    library = "sherpa-onnx"
    runtime_module = "sherpa_onnx"
    compared = "outputs"
    holds_to_a_script = False
    check_flags = ("--plain",)

    def concerns(self, model: Recogniser) -> bool:
        heads = model.named_heads()
        return "transducer" in heads or isinstance(heads.get("ctc"), Ctc) or isinstance(model, Whisper)

    def obstacle(self, model: Recogniser, head: str) -> str | None:
        if isinstance(model, Whisper):
            return whisper_obstacle(model)
        if is_parakeet(model) or isinstance(model, Nemotron):
            return runtime_obstacle(as_parakeet(model))
        module = model.named_heads().get(head)
        if not isinstance(module, Ctc | Transducer):
            return f"it takes Whisper, CTC models and transducers, and a {type(model).__name__} is none of them"
        if not model.tracing_obstacle and model.foreign_tokens(model.default_language):
            return "it cannot hold the model to the script of its language"
        return model.tracing_obstacle or _tokenizer_obstacle(model.tokenizer) or _feature_obstacle(model, module)

    def is_greedy_only(self, model: Recogniser) -> bool:
        return isinstance(model, Nemotron)

    def for_the_check(self, request: ExportRequest) -> Transcriber:
        """The search that is the same on both sides, for all of the audio."""
        method = "ctc_greedy" if request.head == "ctc" else "greedy"
        spellings = request.transcriber.config.spellings
        config = DecodingConfig(method, spellings=spellings, chunk_ms=_choose_chunk(request), speech_detector=False)
        return super().for_the_check(request).with_options(config)

    @torch.no_grad()
    def write(self, request: ExportRequest, folder: Path) -> Written:
        model = request.model
        chunk_ms = _choose_chunk(request)
        if chunk_ms and not request.options.chunk_ms:
            logger.info("The export streams in chunks of %d ms. --chunk-ms sets another size.", chunk_ms)
        writer: GraphWriter
        if isinstance(model, Whisper):
            writer = WhisperGraphs(request, folder, "sherpa")
            recipe = write_whisper(writer, folder)
        elif is_parakeet(model):
            writer = ParakeetGraphs(request, folder, "sherpa")
            recipe = write_parakeet(writer)
        elif isinstance(model, Nemotron):
            assert chunk_ms
            writer = ParakeetGraphs(request, folder, "sherpa")
            recipe = write_nemotron(writer, chunk_ms)
        else:
            writer = _SherpaGraphs(request, folder)
            recipe = writer.write_all(chunk_ms)
        if request.head == "transducer" and not self.is_greedy_only(model):
            recipe["options"]["modeling_unit"] = _write_hotword_units(model.tokenizer, folder)
        recipe["beam"] = request.transcriber.options.beam or 1
        write_json(folder / "recogniser.json", recipe)
        _write_hotwords(request.transcriber, folder)
        is_as_scored = chunk_ms == request.transcriber.config.chunk_ms and isinstance(writer, _SherpaGraphs)
        return Written(writer.difference, keeps_scores=is_as_scored and recipe["beam"] == 1)


def _choose_chunk(request: ExportRequest) -> int | None:
    """Returns the export's chunk size in milliseconds, or None for an offline model."""
    model = request.model
    chunk_ms = request.transcriber.config.chunk_ms
    if isinstance(model, Nemotron) and request.options.chunk_ms == "none":
        raise UserError("sherpa-onnx runs Nemotron only as a stream. Give --chunk-ms a size, or leave it out.")
    can_stream = isinstance(model, Nemotron) or (request.head == "transducer" and model.streaming_encoder is not None)
    if request.options.chunk_ms or not can_stream:
        return chunk_ms
    return chunk_ms or model.usual_chunk_ms


def _tokenizer_obstacle(tokenizer: Tokenizer) -> str | None:
    if not tokenizer.joins_pieces:
        return "it would join the tokenizer's pieces, some of which stand for bytes"
    characters = "".join(piece.removeprefix(" ") for piece in tokenizer.pieces())
    if "▁" in characters or any(each.isspace() for each in characters):
        return "a token has a space within it, or a '▁', which tokens.txt cannot hold"
    return None


def _feature_obstacle(model: Recogniser, head: Ctc | Transducer) -> str | None:
    """Says why none of sherpa-onnx's loaders computes this model's features, or gives None."""
    front_end = graphs.front_end_of(model)
    if front_end and front_end.filterbanks.as_sherpa:
        return None
    if isinstance(head, TransducerHead):
        return "it runs a transducer only on its own filterbanks, which a Conformer gets with model.features=sherpa"
    if model.standardises_audio:
        return None
    if not front_end:
        return "it does not compute the features that this model starts from"
    if front_end.bins != _KALDI_BINS:
        return f"it computes Kaldi's filterbanks only with {_KALDI_BINS} bins, and others with model.features=sherpa"
    return None


class _Loader(NamedTuple):
    factory: str  # of sherpa_onnx.OfflineRecognizer
    options: dict[str, Any]
    metadata: dict[str, Any]  # by which it knows the graph


def _offline_loader(model: Recogniser, head: Ctc | Transducer) -> _Loader:
    """Chooses the loader that computes this model's features."""
    front_end = graphs.front_end_of(model)
    if front_end and front_end.filterbanks.as_sherpa:
        options = {"feature_dim": front_end.bins}
        if isinstance(head, TransducerHead):
            return _Loader("from_transducer", options, {})
        return _Loader("from_zipformer_ctc", options, {"model_type": "zipformer2_ctc"})
    if model.standardises_audio:
        return _Loader("from_omnilingual_asr_ctc", {}, {"model_type": "omnilingual-asr"})
    metadata = {
        "model_type": "fire-red-asr-2-ctc",
        "cmvn_mean": ",".join(["0"] * _KALDI_BINS),
        "cmvn_inv_stddev": ",".join(["1"] * _KALDI_BINS),
    }
    return _Loader("from_fire_red_asr_ctc", {}, metadata)


class _SherpaGraphs(GraphWriter):
    """Writes the ONNX files. The methods for the encoder return how transcribe.py must load them."""

    def __init__(self, request: ExportRequest, folder: Path) -> None:
        super().__init__(folder, "sherpa", request.options.int8)
        self.model = request.model
        self.head_name = request.head
        head: Any = self.model.named_heads()[request.head]
        self.head = head
        tokenizer = self.model.tokenizer
        tokens = [token for token in range(len(tokenizer)) if tokenizer.is_text(token) and token != head.blank]
        self.classes = torch.tensor([head.blank, *tokens])

    def write_all(self, chunk_ms: int | None) -> dict[str, Any]:
        recipe = self.streaming_encoder(chunk_ms) if chunk_ms else self.offline_encoder()
        if isinstance(self.head, TransducerHead):
            self.write_predictor_and_joiner(self.head, self.classes)
        write_symbols(self.model.tokenizer, self.classes, self.head.blank, self.folder / "tokens.txt")
        return recipe

    def offline_encoder(self) -> dict[str, Any]:
        loader = _offline_loader(self.model, self.head)
        name = "encoder" if isinstance(self.head, TransducerHead) else "model"
        front_end = graphs.front_end_of(self.model)
        if front_end:

            def inputs(batch: Batch) -> dict[str, Tensor]:
                return {"features": self._features(batch), "frames": front_end.filterbanks.frames(batch.lengths)}

            output_frames = int(self.model.encode_batch(probe(8), for_search=True).lengths[0])  # of 800 frames
            metadata = loader.metadata | {"subsampling_factor": round(800 / output_frames)}
            self._write(name, graphs.WholeClips, inputs, [(0, 1), (0,)], ["output", "output_frames"], metadata)
        else:
            self._write(name, graphs.OneWaveform, _first_waveform, [(1,)], ["output"], loader.metadata)
        return {"recogniser": "OfflineRecognizer", "factory": loader.factory, "options": loader.options}

    def streaming_encoder(self, chunk_ms: int) -> dict[str, Any]:
        encoder = self.model.streaming_encoder
        assert encoder
        samples = encoder.chunk_of(chunk_ms) * encoder.frame_samples
        frames = samples // HOP
        state_size = sum(cache.numel() for cache in encoder.first_state(torch.zeros(1)))

        def inputs(batch: Batch) -> dict[str, Tensor]:
            rows = len(batch.rows)
            features = self._features(batch)
            chunk = features[:, torch.arange(frames) % features.shape[1]]
            return {"features": chunk, "h": torch.zeros(1, rows, state_size), "c": torch.zeros(1, rows, 1)}

        metadata = {
            "model_type": "lstm",
            "num_encoder_layers": 1,
            "d_model": state_size,
            "rnn_hidden_size": 1,
            "T": frames,
            "decode_chunk_len": frames,
        }
        self._write("encoder", graphs.OneChunk, inputs, [(0,), (1,), (1,)], ["output", "next_h", "next_c"], metadata)
        return {
            "recogniser": "OnlineRecognizer",
            "factory": "from_transducer",
            "options": {"feature_dim": encoder.front_end.bins, "model_type": "lstm"},
            "chunk_samples": samples,
            "least_silence": CLOSING_SILENCE,
        }

    def _features(self, batch: Batch) -> Tensor:
        """Computes the features as sherpa-onnx does."""
        front_end = graphs.front_end_of(self.model)
        assert front_end
        features: Tensor = front_end.filterbanks(batch.waveforms, batch.lengths)
        if front_end.filterbanks.as_sherpa:
            return features - SHERPA_OFFSET
        return features

    def _write(
        self,
        name: str,
        graph_class: type[graphs.Graph],
        inputs: Inputs,
        free: list[tuple[int, ...]],
        outputs: list[str],
        metadata: dict[str, Any],
    ) -> None:
        self.write(name, graph_class(self.model, self.head_name, self.classes), inputs, free, outputs, metadata)


def _first_waveform(batch: Batch) -> dict[str, Tensor]:
    return {"waveforms": batch.waveforms[:1]}


def _symbol(piece: str) -> str:
    return piece.replace(" ", "▁")


def _write_hotwords(transcriber: Transcriber, folder: Path) -> None:
    """Writes the model's hotwords as it spells them. Each gets our bonus, shared out among its tokens."""
    for scorer in transcriber.options.scorers:
        assert isinstance(scorer, Hotwords)
        lines = []
        for phrase in scorer.spellings:
            bonus = scorer.worth(phrase) / len(scorer.tokenizer.encode(phrase))
            lines.append(f"{phrase} :{bonus:.3f}\n")
        (folder / "hotwords.txt").write_text("".join(lines), encoding="utf-8")


def _write_hotword_units(tokenizer: Tokenizer, folder: Path) -> str:
    """Writes bpe.vocab, and returns how sherpa-onnx should cut hotwords: by those scores, or into characters."""
    pieces = {token: piece for token, piece in enumerate(tokenizer.pieces()) if tokenizer.is_text(token)}
    lines = []
    for token, piece in pieces.items():
        score = -1.0
        if isinstance(tokenizer, SentencePieceTokenizer):
            score = tokenizer.model.get_score(token)
        lines.append(f"{_symbol(piece)}\t{score}\n")
    (folder / "bpe.vocab").write_text("".join(lines), encoding="utf-8")
    if 2 * sum(map(is_a_word, pieces.values())) > len(pieces):
        return "cjkchar"
    return "bpe"
