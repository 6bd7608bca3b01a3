"""The settings of a realtime transcription session, as its client gives them."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from asr_train.serving.limits import Refusal
from asr_train.serving.wishes import Wishes, one_language

T = TypeVar("T")

ENCODINGS = {"audio/pcm": ("PCM_16", 2), "audio/pcmu": ("ULAW", 1), "audio/pcma": ("ALAW", 1)}  # with their bytes
_PCM_RATE = 24_000
_TELEPHONE_RATE = 8000
# Clients often spell out these defaults. Our detector has that threshold, and keeps at least so much before speech.
_FIXED_OF_TURNS = {"threshold": 0.5, "prefix_padding_ms": 300, "create_response": False, "interrupt_response": False}


@dataclass(frozen=True)
class SessionSettings:
    encoding: str = "audio/pcm"
    rate: int = _PCM_RATE
    wishes: Wishes = field(default_factory=Wishes)
    detects_turns: bool = True
    silence_ms: int | None = None  # by default, the model's endpoint

    def updated(self, session: Any) -> "SessionSettings":
        session = _section(session, "session", ["type", "model", "audio"])
        if session.get("type", "transcription") != "transcription":
            raise Refusal("This server only transcribes. Set the type to `transcription`.", "session.type")
        audio = _section(session.get("audio"), "session.audio", ["input"])
        given = _section(audio.get("input"), "session.audio.input", ["format", "transcription", "turn_detection"])
        settings = self
        if given.get("format"):
            settings = settings.with_format(given["format"])
        if given.get("transcription"):
            settings = replace(settings, wishes=_changed(self.wishes, given["transcription"]))
        if "turn_detection" in given:
            settings = settings.with_turns(given["turn_detection"])
        return settings

    def as_json(self) -> dict[str, Any]:
        turns = {"type": "server_vad", "silence_duration_ms": self.silence_ms} if self.detects_turns else None
        given = {
            "format": {"type": self.encoding, "rate": self.rate},
            "transcription": {"language": self.wishes.language, "prompt": self.wishes.prompt},
            "turn_detection": turns,
        }
        return {"type": "transcription", "object": "realtime.transcription_session", "audio": {"input": given}}

    def with_format(self, given: Any) -> "SessionSettings":
        given = _section(given, "format", ["type", "rate"])
        encoding = _value(given, "type", str) or "audio/pcm"
        if encoding not in ENCODINGS:
            raise Refusal(f"The format's type must be one of: {', '.join(ENCODINGS)}.", "format.type")
        rate = _value(given, "rate", int) or (_PCM_RATE if encoding == "audio/pcm" else _TELEPHONE_RATE)
        if not _TELEPHONE_RATE <= rate <= 192_000:
            raise Refusal("The format's rate must be from 8000 to 192000.", "format.rate")
        return replace(self, encoding=encoding, rate=rate)

    def with_turns(self, given: Any) -> "SessionSettings":
        if given is None:
            return replace(self, detects_turns=False, silence_ms=None)
        given = _section(given, "turn_detection", ["type", "silence_duration_ms", *_FIXED_OF_TURNS])
        for key, value in _FIXED_OF_TURNS.items():
            if given.get(key) not in (None, value):
                raise Refusal(f"This server's {key} is always {json.dumps(value)}.", f"turn_detection.{key}")
        if given.get("type") != "server_vad":
            raise Refusal("Turns are detected by `server_vad`, or not at all.", "turn_detection.type")
        return replace(self, detects_turns=True, silence_ms=_value(given, "silence_duration_ms", int))


def _changed(wishes: Wishes, given: Any) -> Wishes:
    given = _section(given, "transcription", ["model", "language", "languages", "prompt", "keywords"])
    if "language" in given or "languages" in given:
        wishes = wishes._replace(language=one_language(_value(given, "language", str), _texts(given, "languages")))
    if "prompt" in given:
        wishes = wishes._replace(prompt=_value(given, "prompt", str) or "")
    if "keywords" in given:
        wishes = wishes._replace(keywords=tuple(_texts(given, "keywords")))
    return wishes


def _section(given: Any, name: str, known: Collection[str]) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise Refusal(f"{name} must be an object.", name)
    for key, value in given.items():
        if key not in known and value not in (None, []):
            raise Refusal(f"This server does not take {name}.{key:.40}. It takes: {', '.join(known)}.", name)
    return given


def _value(section: dict[str, Any], key: str, kind: type[T]) -> T | None:
    value = section.get(key)
    if value is None or isinstance(value, kind):
        return value
    raise Refusal(f"{key} must be of the type {kind.__name__}.", key)


def _texts(section: dict[str, Any], key: str) -> list[str]:
    values = _value(section, key, list) or []
    if not all(isinstance(each, str) for each in values):
        raise Refusal(f"{key} must be a list of texts.", key)
    return values
