"""Writes a folder for unmodified sherpa-onnx, and checks it there."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asr_train.audio.features import HOP, SHERPA_OFFSET
from asr_train.audio.probe import probe
from asr_train.core.batch import Batch
from asr_train.core.errors import UserError, import_extra
from asr_train.export import sherpa_graphs as graphs
from asr_train.export.base import Exporter, ExportRequest, Written, require_close, require_same_transcripts
from asr_train.export.examples import copy_example
from asr_train.export.onnx import traced
from asr_train.inference.config import USUAL_CHUNK_MS, DecodingConfig
from asr_train.inference.transcriber import Transcriber
from asr_train.models.contract import Recogniser
from asr_train.models.encoders.front_end import TAIL
from asr_train.models.heads.ctc import Ctc
from asr_train.models.heads.transducer.base import Transducer
from asr_train.models.heads.transducer.head import TransducerHead
from asr_train.storage.writing import write_json
from asr_train.text.scripts import is_a_word
from asr_train.text.tokenizers import SentencePieceTokenizer, Tokenizer

logger = logging.getLogger(__name__)

_KALDI_BINS = 80

Inputs = Callable[[Batch], dict[str, Tensor]]  # makes a graph's inputs, by name, from test signals


class SherpaExporter(Exporter):
    library = "sherpa-onnx"
    compared = "outputs"

    def concerns(self, model: Recogniser) -> bool:
        heads = model.named_heads()
        return "transducer" in heads or isinstance(heads.get("ctc"), Ctc)

    def obstacle(self, model: Recogniser, head: str) -> str | None:
        module = model.named_heads().get(head)
        if not isinstance(module, Ctc | Transducer):
            return f"it takes CTC models and transducers, and a {type(model).__name__} is neither"
        return model.tracing_obstacle or _tokenizer_obstacle(model.tokenizer) or _feature_obstacle(model, module)

    @torch.no_grad()
    def write(self, request: ExportRequest, folder: Path) -> Written:
        model = request.model
        chunk_ms = _choose_chunk(request)
        if request.decoding.get("hotwords"):
            logger.warning("The model's stored hotwords are not exported. Give them to sherpa-onnx in a file.")
        clips = request.read_speech()
        for library in ("onnxscript", "onnxruntime", "sherpa_onnx"):
            import_extra(library, "sherpa")

        writer = _GraphWriter(request, folder)
        recipe = writer.streaming_encoder(chunk_ms) if chunk_ms else writer.offline_encoder()
        if isinstance(writer.head, TransducerHead):
            writer.predictor_and_joiner()
            recipe["options"]["modeling_unit"] = _write_hotword_units(model.tokenizer, folder)
        recipe["beam"] = 1  # the default of transcribe.py
        if request.decoding.get("method") == "transducer_beam":
            recipe["beam"] = request.decoding["beam"]
        _write_tokens(model.tokenizer, writer.classes[1:].tolist(), folder)
        write_json(folder / "recogniser.json", recipe)
        copy_example("sherpa", folder)

        if not clips:
            logger.warning(
                "No speech is at hand, so sherpa-onnx is tried only on test signals. Name some with --check-on."
            )
            clips = [probe(seconds).waveforms[0].numpy() for seconds in (1.7, 3.1)]
        method = "ctc_greedy" if request.head == "ctc" else "greedy"
        transcriber = Transcriber(model, DecodingConfig(method, chunk_ms=chunk_ms))
        program = [str(folder / "transcribe.py"), "--beam", "1"]  # greedy too
        require_same_transcripts(transcriber, program, "sherpa-onnx", clips, request.options.int8)
        decodes_otherwise = request.options.int8 or chunk_ms or _leaves_out_a_transducer(request)
        return Written(max(writer.differences), keeps_scores=not decodes_otherwise)


def _leaves_out_a_transducer(request: ExportRequest) -> bool:
    return request.head != "transducer" and "transducer" in request.model.named_heads()


def _choose_chunk(request: ExportRequest) -> int | None:
    """Returns the export's chunk size in milliseconds, or None for an offline model."""
    asked = request.options.chunk_ms
    if _leaves_out_a_transducer(request):
        cause = f"The model decodes with {request.decoding['method']}"
        remedy = "For its transducer, first run `evaluate` with --method transducer_beam --save-decoding."
        if isinstance(asked, int):
            raise UserError(f"{cause}, and --chunk-ms needs a transducer. {remedy}")
        logger.warning("%s, so its CTC head is exported, which cannot stream there. %s", cause, remedy)
    can_stream = request.head == "transducer" and request.model.streaming_encoder is not None
    if isinstance(asked, int):
        if not can_stream:
            raise UserError("--chunk-ms needs a transducer that was trained with model.streaming=true. Leave it out.")
        return asked
    if asked == "none" or not can_stream:
        return None
    chunk_ms: int = request.decoding.get("chunk_ms") or USUAL_CHUNK_MS
    logger.info("The export streams in chunks of %d ms. --chunk-ms sets another size, or `none`.", chunk_ms)
    return chunk_ms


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


class _GraphWriter:
    """Writes the ONNX files. The methods for the encoder return how transcribe.py must load them."""

    def __init__(self, request: ExportRequest, folder: Path) -> None:
        self.model = request.model
        self.head_name = request.head
        head: Any = self.model.named_heads()[request.head]
        self.head = head
        self.int8 = request.options.int8
        self.folder = folder
        tokenizer = self.model.tokenizer
        tokens = [token for token in range(len(tokenizer)) if tokenizer.is_text(token) and token != head.blank]
        self.classes = torch.tensor([head.blank, *tokens])
        self.differences: list[float] = []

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
            "least_silence": TAIL * HOP,
        }

    def predictor_and_joiner(self) -> None:
        classes = len(self.classes)
        config = self.head.config
        generator = torch.Generator().manual_seed(0)

        def contexts(batch: Batch) -> dict[str, Tensor]:
            return {"contexts": torch.randint(-1, classes, (len(batch.rows), config.context), generator=generator)}

        def states(batch: Batch) -> dict[str, Tensor]:
            return {
                "encoder_out": torch.randn(len(batch.rows), config.width, generator=generator),
                "predictor_out": torch.randn(len(batch.rows), config.width, generator=generator),
            }

        metadata = {"vocab_size": classes, "context_size": config.context}
        self._write("decoder", graphs.Predictor, contexts, [(0,)], ["output"], metadata)
        self._write("joiner", graphs.Joiner, states, [(0,), (0,)], ["logits"], {})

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
        """Traces a graph at one size, writes it, and compares it with the original at other sizes."""
        import onnxruntime

        graph = graph_class(self.model, self.head_name, self.classes).eval()
        path = self.folder / f"{name}.onnx"
        trials = [inputs(probe(0.4)), inputs(probe(0.9, 3.1, 1.7))]
        expected = [graph(*trial.values()) for trial in trials]  # which also fills the caches of constants
        program = traced(graph, inputs(probe(1.0, 0.7)), free, outputs)
        program.model.metadata_props.update({key: str(value) for key, value in metadata.items()})
        program.save(path)
        session = onnxruntime.InferenceSession(path)
        for trial, ours in zip(trials, expected, strict=True):
            if isinstance(ours, Tensor):
                ours = [ours]
            theirs = session.run(None, {key: value.numpy() for key, value in trial.items()})
            for our_output, their_output in zip(ours, theirs, strict=True):
                self.differences.append(require_close(our_output, torch.from_numpy(their_output)))
        if self.int8:
            _quantise(path)


def _first_waveform(batch: Batch) -> dict[str, Tensor]:
    return {"waveforms": batch.waveforms[:1]}


def _quantise(path: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(path)
    del model.graph.value_info[:]  # the quantiser transposes weights, and would then find these shapes wrong
    path.with_suffix(".onnx.data").unlink(missing_ok=True)
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it advises on the root logger
    try:
        # Without the reduced range, sums overflow on x86 processors that lack VNNI.
        quantize_dynamic(model, path, ["MatMul"], per_channel=True, reduce_range=True)
    finally:
        logging.disable(disabled)


def _symbol(piece: str) -> str:
    return piece.replace(" ", "▁")


def _write_tokens(tokenizer: Tokenizer, tokens: list[int], folder: Path) -> None:
    pieces = tokenizer.pieces()
    symbols = ["<blk>"] + [_symbol(pieces[token]) for token in tokens]
    lines = [f"{symbol} {number}\n" for number, symbol in enumerate(symbols)]
    (folder / "tokens.txt").write_text("".join(lines), encoding="utf-8")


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
