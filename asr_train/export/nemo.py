"""Writes a Parakeet as a `.nemo` file, which NeMo restores."""

import base64
import json
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from asr_train.core.utterance import SAMPLE_RATE
from asr_train.export.base import Exporter, ExportRequest, Written
from asr_train.export.parakeet import as_parakeet, classes_of, is_parakeet, warn_of_the_script
from asr_train.models.contract import Recogniser
from asr_train.models.families.general.framewise import Framewise
from asr_train.models.nemo import names
from asr_train.models.peft_adapters import merge_lora
from asr_train.text.pretrained_tokenizer import as_stock

MODEL = "model.nemo"

_MODULES = "nemo.collections.asr.modules"
_MODELS = "nemo.collections.asr.models"


class NemoExporter(Exporter):
    library = "nemo"
    runtime_module = "nemo"
    holds_to_a_script = False

    def concerns(self, model: Recogniser) -> bool:
        return is_parakeet(model)

    def obstacle(self, model: Recogniser, head: str) -> str | None:
        if not is_parakeet(model):
            return f"it takes Parakeet, and this is a {type(model).__name__}"
        parakeet = as_parakeet(model)
        encoder = parakeet.network.config.encoder_config
        if encoder.attention_bias != encoder.convolution_bias or encoder.intermediate_size % encoder.hidden_size:
            return "NeMo has no encoder of its shape"
        if "<unk>" not in model.tokenizer.pieces():
            return "NeMo needs a tokenizer of SentencePiece, and not one of characters"
        stock = model.transformers_export()
        return stock and stock.obstacle

    @torch.no_grad()
    def write(self, request: ExportRequest, folder: Path) -> Written:
        model = as_parakeet(request.model)
        warn_of_the_script(request)
        merge_lora(model)
        tokenizer = _sentencepiece(model)
        pieces = [each.piece for each in tokenizer.pieces]
        with tempfile.TemporaryDirectory(dir=folder) as name, tarfile.open(folder / MODEL, "w") as archive:
            scratch = Path(name)
            torch.save(_weights(model), scratch / names.WEIGHTS)
            files = {
                names.CONFIG: yaml.safe_dump(_config(model, pieces), allow_unicode=True, sort_keys=False).encode(),
                "0_tokenizer.model": tokenizer.SerializeToString(),
                "0_tokenizer.vocab": "".join(f"{each.piece}\t{each.score:g}\n" for each in tokenizer.pieces).encode(),
                "0_vocab.txt": "".join(
                    f"{piece[1:] or piece if piece[0] == '▁' else '##' + piece}\n" for piece in pieces
                ).encode(),
            }
            for file, content in files.items():
                (scratch / file).write_bytes(content)
            for file in (*files, names.WEIGHTS):
                entry = tarfile.TarInfo(f"./{file}")  # without this machine's user
                entry.size = (scratch / file).stat().st_size
                with (scratch / file).open("rb") as opened:
                    archive.addfile(entry, opened)
        return Written(None)


def _weights(model: Framewise) -> dict[str, torch.Tensor]:
    classes = classes_of(model)
    weights = {}
    for name, weight in model.network.state_dict().items():
        if name in model.vocabulary_axes:  # after the classes come any durations
            weight = torch.cat([weight[classes], weight[len(classes) :]])
        weights[names.in_nemo(name)] = weight
    weights["preprocessor.featurizer.window"] = torch.hann_window(model.extractor.win_length, periodic=False)
    weights["preprocessor.featurizer.fb"] = model.extractor.mel_filters[None].float()
    return weights


def _sentencepiece(model: Framewise) -> Any:
    """The tokenizer without its blank. SentencePiece's BPE merges first what gives the piece of the highest score."""
    description = json.loads(as_stock(model.tokenizer, "<blank>").backend_tokenizer.to_str())
    learnt = description["model"]
    added = {each["content"] for each in description["added_tokens"]}
    tokenizer = ModelProto()
    if learnt["type"] == "BPE":
        tokenizer.trainer_spec.model_type = tokenizer.trainer_spec.BPE
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(learnt["merges"])))}
    else:
        scores = dict(learnt["vocab"])
    lowest = min(scores.values(), default=0.0) - 1
    pieces = model.tokenizer.pieces()
    for place, token in enumerate(classes_of(model)[:-1].tolist()):
        text = pieces[token].replace(" ", "▁")
        piece = tokenizer.pieces.add(piece=text, score=scores.get(text, lowest))
        if text == "<unk>":
            piece.type = piece.UNKNOWN
            tokenizer.trainer_spec.unk_id = place
        elif not model.tokenizer.is_text(token):
            piece.type = piece.CONTROL
        elif text in added:
            piece.type = piece.USER_DEFINED
    tokenizer.trainer_spec.vocab_size = len(tokenizer.pieces)
    tokenizer.trainer_spec.bos_id = tokenizer.trainer_spec.eos_id = -1
    for normaliser in (description["normalizer"] or {}).get("normalizers", ()):
        if normaliser.get("precompiled_charsmap"):
            tokenizer.normalizer_spec.precompiled_charsmap = base64.b64decode(normaliser["precompiled_charsmap"])
    return tokenizer


def _config(model: Framewise, pieces: list[str]) -> dict[str, Any]:
    stock = model.network.config.encoder_config
    extractor = model.extractor
    encoder = {key: getattr(stock, name) for key, (_, name) in names.ENCODER.items()}
    encoder["ff_expansion_factor"] = stock.intermediate_size // stock.hidden_size
    encoder |= {"dropout_pre_encoder": stock.dropout, "dropout_emb": stock.dropout_positions}
    preprocessor = {
        "features": extractor.feature_size,
        "window_size": extractor.win_length / SAMPLE_RATE,
        "window_stride": extractor.hop_length / SAMPLE_RATE,
        "n_fft": extractor.n_fft,
        "preemph": extractor.preemphasis,
        "pad_to": 0,
    }
    files = {"model_path": "0_tokenizer.model", "vocab_path": "0_vocab.txt", "spe_tokenizer_vocab": "0_tokenizer.vocab"}
    config = {
        "sample_rate": SAMPLE_RATE,
        "tokenizer": {"dir": ".", "type": "bpe"} | {key: f"nemo:{name}" for key, name in files.items()},
        "preprocessor": _module("AudioToMelSpectrogramPreprocessor", **preprocessor, **names.FIXED["preprocessor"]),
        "encoder": _module("ConformerEncoder", **encoder, **names.FIXED["encoder"]),
    }
    # `transcribe` reads these.
    config |= {
        f"{split}_ds": {"manifest_filepath": None, "sample_rate": SAMPLE_RATE} for split in ("train", "validation")
    }
    if "transducer" in model.named_heads():
        return config | _transducer_config(model.network.config, pieces)
    return config | {
        "target": f"{_MODELS}.ctc_bpe_models.EncDecCTCModelBPE",
        "decoder": _module("ConvASRDecoder", feat_in=stock.hidden_size, num_classes=len(pieces), vocabulary=pieces),
        "decoding": {"strategy": "greedy_batch"},
    }


def _transducer_config(stock: Any, pieces: list[str]) -> dict[str, Any]:
    width = stock.decoder_hidden_size
    sizes = {"enc_hidden": stock.encoder_config.hidden_size, "pred_hidden": width, "joint_hidden": width}
    predictor = {"pred_hidden": width, "pred_rnn_layers": stock.num_decoder_layers, "dropout": 0.2}
    joiner = {"joint_hidden": width, "activation": stock.hidden_act, "dropout": 0.2}
    joiner |= {"encoder_hidden": sizes["enc_hidden"], "pred_hidden": width}
    config: dict[str, Any] = {
        "target": f"{_MODELS}.rnnt_bpe_models.EncDecRNNTBPEModel",
        "model_defaults": sizes,
        "labels": list(pieces),
        "decoder": _module("RNNTDecoder", prednet=predictor, vocab_size=len(pieces), blank_as_pad=True),
        "joint": _module("RNNTJoint", jointnet=joiner, num_classes=len(pieces), vocabulary=pieces),
        "decoding": {"strategy": "greedy_batch", "greedy": {"max_symbols": stock.max_symbols_per_step}},
        "loss": {"loss_name": "default"},
    }
    durations = getattr(stock, "durations", None)
    if durations:
        sizes |= {"tdt_durations": list(durations), "num_tdt_durations": len(durations)}
        config["joint"]["num_extra_outputs"] = len(durations)
        config["decoding"] |= {"model_type": "tdt", "durations": list(durations)}
        config["loss"] = {"loss_name": "tdt", "tdt_kwargs": {"durations": list(durations), "sigma": 0.02, "omega": 0.1}}
    return config


def _module(name: str, **settings: Any) -> dict[str, Any]:
    return {"_target_": f"{_MODULES}.{name}", **settings}
