"""Writes decoding.json, which tells an export's program how its model decodes."""

import json
from pathlib import Path
from typing import Any

from asr_train.inference.transcriber import Transcriber
from asr_train.models.families.general.framewise import Framewise
from asr_train.models.families.general.prompted import Prompted
from asr_train.models.families.whisper.decoder import WhisperDecoder
from asr_train.models.families.whisper.model import SILENT_FRAMES, Whisper
from asr_train.models.heads.ctc import Ctc
from asr_train.models.heads.transducer.base import Transducer
from asr_train.search.phrases import PhraseScorer


def write_decoding(transcriber: Transcriber, folder: Path) -> None:
    phrases = None
    for scorer in transcriber.options.scorers:
        assert isinstance(scorer, PhraseScorer)  # no format carries any other
        phrases = {"pieces": scorer.pieces, "worths": scorer.worths, "advances": scorer.advances}
    decoding = {
        "method": transcriber.config.method,
        "beam": transcriber.options.beam,
        "length_penalty": transcriber.options.length_penalty,
        "detects_speech": transcriber.config.detects_speech,
        "longest_samples": transcriber.model.longest_clip,
        "head": _head(transcriber),
        "phrases": phrases,
    }
    # In ASCII, since a piece may be a part of a character.
    (folder / "decoding.json").write_text(json.dumps(decoding, indent=1) + "\n")


def _head(transcriber: Transcriber) -> dict[str, Any]:
    model = transcriber.model
    head = transcriber.head
    if isinstance(model, Whisper) and isinstance(head, WhisperDecoder):
        return _whisper(model, head)
    if isinstance(model, Prompted):
        return _prompted(model)
    assert isinstance(head, Ctc | Transducer)
    described: dict[str, Any] = {"name": "ctc", "blank": head.blank}
    if isinstance(head, Transducer):
        described |= {
            "name": "transducer",
            "classes": head.classes,
            "context": head.context,
            "most_tokens_a_frame": head.most_tokens_a_frame,
            "durations": list(head.durations),
        }
    if isinstance(model, Framewise):
        described |= {"first_frame": model.first_frame, "hop": model.hop}
    return described


def _whisper(model: Whisper, head: WhisperDecoder) -> dict[str, Any]:
    prefixes = head.prefixes
    suppressed = head.generation_config.suppress_tokens or []
    silent_frames = None
    if model.config.decoding_window == "real":
        silent_frames = SILENT_FRAMES
    return {
        "name": "whisper",
        "is_multilingual": prefixes.multilingual,
        "language": model.default_language and prefixes.languages.as_known(model.default_language),
        "language_is_prior": False,
        "task": prefixes.default_task,
        "prompt": list(head.prompt),
        "start": prefixes.start,
        "task_token": prefixes.task_token(None),
        "no_timestamps": prefixes.no_timestamps,
        "end": head.end,
        "ends": [head.end],
        "classes": model.whisper.config.vocab_size,
        "most_frames": model.most_frames,
        "silent_frames": silent_frames,
        "suppressed_at_first": head.generation_config.begin_suppress_tokens or [],
        "suppresses_signs": bool(suppressed) and not set(model.state.allowed_tokens) - {head.end},
        "languages": prefixes.tokens,
    }


def _prompted(model: Prompted) -> dict[str, Any]:
    head = model.head
    return {
        "name": "prompted",
        "language_argument": model.prompter.language_argument,
        "ends": [head.end, *head.other_ends],
        "answer_after": head.answer_after,
        "classes": len(model.tokenizer),
        "most_positions": getattr(head, "most_positions", None),
    }
