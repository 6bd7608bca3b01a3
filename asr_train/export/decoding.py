"""Writes decoding.json, which tells an export's program how its model decodes."""

import json
import shutil
from itertools import takewhile
from pathlib import Path
from typing import Any

from asr_train.inference.transcriber import Transcriber
from asr_train.models.contract import Recogniser
from asr_train.models.families.general.framewise import Framewise
from asr_train.models.families.general.prompted import Prompted
from asr_train.models.families.whisper.decoder import WhisperDecoder
from asr_train.models.families.whisper.model import SILENT_FRAMES, Whisper
from asr_train.models.heads.ctc import Ctc
from asr_train.models.heads.transducer.base import Transducer
from asr_train.search.phrases import PhraseScorer
from asr_train.search.token_lm import LM, TokenScorer
from asr_train.text.languages import language_code, scripts_of_text


def write_decoding(format: str, transcriber: Transcriber, folder: Path) -> None:
    phrases = None
    lm = None
    for scorer in transcriber.options.scorers:
        if isinstance(scorer, TokenScorer):
            shutil.copyfile(str(transcriber.config.lm), folder / LM)
            lm = {"weight": scorer.weight, "bonus": scorer.bonus}
        else:
            assert isinstance(scorer, PhraseScorer)  # no format carries any other
            phrases = {"pieces": scorer.pieces, "worths": scorer.worths, "advances": scorer.advances}
    decoding = {
        "format": format,
        "method": transcriber.config.method,
        "beam": transcriber.options.beam,
        "length_penalty": transcriber.options.length_penalty,
        "detects_speech": transcriber.config.detects_speech,
        "longest_samples": transcriber.model.longest_clip,
        "language": _language(transcriber.model),
        "head": _head(transcriber),
        "script": _script(transcriber.model),
        "phrases": phrases,
        "lm": lm,
        "spellings": transcriber.config.spellings,
    }
    # In ASCII, since a piece may be a part of a character.
    (folder / "decoding.json").write_text(json.dumps(decoding, indent=1) + "\n")


def _language(model: Recogniser) -> dict[str, Any] | None:
    """The rule of a model that is told its language."""
    rule = model.languages
    if not rule:
        return None
    detectable: list[str] = []
    if isinstance(model, Whisper) and rule.detects:
        detectable = list(model.prefixes.tokens)
    elif isinstance(model, Prompted):
        detectable = list(model.prompter.detectable)
    own = rule.known(model.default_language)
    return {"own": own, "is_prior": bool(rule.preferred), "assumed": rule.assumed, "detectable": detectable}


def _script(model: Recogniser) -> dict[str, Any] | None:
    """The tokens by which any other model is held to the script of its language."""
    language = model.default_language
    if model.languages or not language:
        return None
    foreign = model.script_rule.foreign_tokens(language)
    borrowed = sorted(set(model.script_rule.foreign_tokens(language, loan_words=False)).difference(foreign))
    without_letters = []
    if borrowed:
        without_letters = [token for token, piece in enumerate(model.tokenizer.pieces()) if not scripts_of_text(piece)]
    code = language_code(language) or language
    return {"language": code, "foreign": foreign, "borrowed": borrowed, "without_letters": without_letters}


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
    if model.languages:
        described |= {"language_argument": "language", "known_languages": list(model.languages.names)}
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
    names = model.prompter.detectable
    preambles = [model.tokenizer.plain(f"{model.prompter.quirks.language_after} {name}") for name in names.values()]
    shared = [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*preambles, strict=False))]
    return {
        "name": "prompted",
        "language_argument": model.prompter.language_argument,
        "ends": [head.end, *head.other_ends],
        "answer_after": head.answer_after,
        "classes": len(model.tokenizer),
        "most_positions": getattr(head, "most_positions", None),
        "before_language": shared,
        "languages": {code: tokens[len(shared)] for code, tokens in zip(names, preambles, strict=True)},
    }
