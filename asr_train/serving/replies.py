"""A transcript in each of the protocol's response formats."""

import math
import zlib
from typing import Any

from starlette.responses import JSONResponse, PlainTextResponse, Response

from asr_train.inference.subtitles import segments_of
from asr_train.inference.transcript import Transcript
from asr_train.search.hypothesis import Segment
from asr_train.text.languages import language_names
from asr_train.text.tokenizers import Tokenizer

FORMATS = ("json", "text", "srt", "vtt", "verbose_json", "diarized_json")
_LEAST_CONFIDENCE = 1e-9


def usage(seconds: float) -> dict[str, Any]:
    return {"type": "duration", "seconds": round(seconds, 3)}


def reply(transcript: Transcript, seconds: float, format: str, with_words: bool, tokenizer: Tokenizer) -> Response:
    if format == "text":
        return PlainTextResponse(f"{transcript.text}\n")
    if format in ("srt", "vtt"):
        return PlainTextResponse("".join(transcript.subtitles(format, seconds)))
    body: dict[str, Any] = {"text": transcript.text, "usage": usage(seconds)}
    if format != "json":
        body |= {"task": "transcribe", "duration": seconds}
    if format == "diarized_json":
        body["segments"] = turns(transcript)
    if format == "verbose_json":
        body["language"] = _name_of(transcript.language)
        segments = segments_of(transcript.words, transcript.segments) or []
        body["segments"] = [_segment(number, each, transcript, tokenizer) for number, each in enumerate(segments)]
    if with_words:
        body["words"] = [{"word": each.word, "start": each.start, "end": each.end} for each in transcript.words or ()]
    return JSONResponse(body)


def turns(transcript: Transcript) -> list[dict[str, Any]]:
    return [
        {"type": "transcript.text.segment", "id": f"seg_{number}", "speaker": turn.speaker, **turn.segment._asdict()}
        for number, turn in enumerate(transcript.turns or ())
    ]


def _name_of(code: str | None) -> str:
    return next((name for name, each in language_names().items() if each == code), code or "unknown")


def _segment(number: int, segment: Segment, transcript: Transcript, tokenizer: Tokenizer) -> dict[str, Any]:
    own = [word.confidence for word in transcript.words or () if segment.start <= word.start < segment.end]
    logs = [math.log(max(_LEAST_CONFIDENCE, each)) for each in own or [transcript.confidence]]
    text = segment.text.encode()
    return segment._asdict() | {
        "id": number,
        "seek": round(100 * segment.start),
        "tokens": tokenizer.encode(segment.text),
        "temperature": 0.0,
        "avg_logprob": sum(logs) / len(logs),
        "compression_ratio": len(text) / len(zlib.compress(text)),
        "no_speech_prob": 0.0,  # what the detector does not take for speech gets no segment
    }
