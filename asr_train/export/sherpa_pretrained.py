"""Parakeet and Whisper for sherpa-onnx. Each function returns how transcribe.py must load what it has written."""

import base64
from pathlib import Path
from typing import Any

from asr_train.export.parakeet import ParakeetGraphs, write_symbols
from asr_train.export.sherpa_features import OF_TRANSDUCERS, Filterbank, FromSherpa
from asr_train.export.whisper_graphs import WhisperGraphs
from asr_train.models.families.whisper.model import Whisper

HALF_A_FRAME = 80  # samples, by which its frames lie later than the model's
_WHISPERS_WINDOW = 470_400  # 29.4 s, since it drops the end of a longer clip


def write_parakeet(graphs: ParakeetGraphs) -> dict[str, Any]:
    own = Filterbank(graphs.config.encoder_config.num_mel_bins)
    recipe = {"recogniser": "OfflineRecognizer", "lead_samples": HALF_A_FRAME}
    if not graphs.is_transducer:
        metadata = _write_tokens(graphs) | {"model_type": "EncDecCTCModelBPE", "vocab_size": len(graphs.classes)}
        graphs.write_encoder("model", metadata | {"feat_dim": own.bins}, FromSherpa(own, own))
        return recipe | {"factory": "from_nemo_ctc", "options": {"feature_dim": own.bins}}
    metadata = write_transducer_parts(graphs) | {"feat_dim": OF_TRANSDUCERS.bins}
    graphs.write_encoder("encoder", metadata, FromSherpa(OF_TRANSDUCERS, own))
    options = {"feature_dim": OF_TRANSDUCERS.bins, "model_type": "nemo_transducer"}
    return recipe | {"factory": "from_transducer", "options": options}


def write_transducer_parts(graphs: ParakeetGraphs) -> dict[str, Any]:
    """Writes all but the encoder, and returns the metadata that the encoder must have for them."""
    graphs.write_predictor("decoder")
    graphs.write_joiner("joiner")
    return _write_tokens(graphs) | {
        "model_type": "EncDecRNNTBPEModel",
        "vocab_size": len(graphs.classes) - 1,
        "pred_rnn_layers": graphs.config.num_decoder_layers,
        "pred_hidden": graphs.config.decoder_hidden_size,
        "url": "tdt" if graphs.has_durations else "rnnt",  # by this it knows that the joiner gives durations
    }


def _write_tokens(graphs: ParakeetGraphs) -> dict[str, Any]:
    """Returns the metadata of any of NeMo's encoders. Each graph normalises its own features."""
    write_symbols(graphs.model.tokenizer, graphs.classes, graphs.model.blank, graphs.folder / "tokens.txt")
    return {"normalize_type": "", "subsampling_factor": graphs.config.encoder_config.subsampling_factor}


def write_whisper(graphs: WhisperGraphs, folder: Path) -> dict[str, Any]:
    model = graphs.model
    graphs.write_for_sherpa(_whisper_metadata(model))
    pieces = model.tokenizer.pieces()[: graphs.config.eos_token_id]
    symbols = [base64.b64encode(piece.encode(errors="surrogateescape")).decode() for piece in pieces]
    (folder / "tokens.txt").write_text("".join(f"{symbol} {token}\n" for token, symbol in enumerate(symbols) if symbol))
    options = {"language": "", "task": model.prefixes.default_task}  # the graph chooses the language
    recipe = {"recogniser": "OfflineRecognizer", "factory": "from_whisper", "options": options}
    return recipe | {"lead_samples": HALF_A_FRAME, "window_samples": min(_WHISPERS_WINDOW, model.longest_clip)}


def _whisper_metadata(model: Whisper) -> dict[str, Any]:
    assert model.decoder
    config = model.whisper.config
    prefixes = model.prefixes
    sequence = [prefixes.start]
    if prefixes.multilingual:
        sequence += [next(iter(prefixes.tokens.values())), prefixes.task_token(None)]
    # The special tokens have one order in every Whisper, and end with that for no timestamps.
    last = ("translate", "transcribe", "sot_lm", "sot_prev", "no_speech", "no_timestamps")
    special = {name: prefixes.no_timestamps - back for back, name in enumerate(reversed(last))}
    lists = {
        "sot_sequence": sequence,
        "all_language_tokens": prefixes.tokens.values(),
        "all_language_codes": prefixes.tokens,
        "non_speech_tokens": model.decoder.generation_config.suppress_tokens or [prefixes.start],
    }
    return {
        "model_type": "whisper-tuned",
        "n_mels": config.num_mel_bins,
        "n_vocab": config.vocab_size,
        "n_audio_ctx": config.max_source_positions,
        "n_audio_state": config.d_model,
        "n_audio_head": config.encoder_attention_heads,
        "n_audio_layer": config.encoder_layers,
        "n_text_ctx": config.max_target_positions,
        "n_text_state": config.d_model,
        "n_text_head": config.decoder_attention_heads,
        "n_text_layer": config.decoder_layers,
        "sot": prefixes.start,
        "sot_index": 0,
        "eot": config.eos_token_id,
        "blank_id": model.tokenizer.plain(" ")[0],
        "is_multilingual": int(prefixes.multilingual),
        **special,
        **{name: ",".join(map(str, values)) for name, values in lists.items()},
    }
