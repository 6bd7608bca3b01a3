"""What neither an architecture's config nor its processor tells. Most architectures need no entry."""

from dataclasses import dataclass, field
from typing import Any

from asr_train.core.utterance import SAMPLE_RATE


@dataclass(frozen=True)
class Quirks:
    refusal: str | None = None
    requires: tuple[str, str] | None = None  # a module, and our extra that installs it
    options: dict[str, Any] = field(default_factory=dict)  # for its processor's request
    # Unless it is told the language, it first writes this text, the language's name, and then the token below.
    language_after: str | None = None
    answer_after: str | None = None


_SEAMLESS = Quirks("it is told its language inside `generate`, and not by its processor")
_NO_RECOGNISER = Quirks("it does not recognise speech")

_QUIRKS = {
    "qwen3_asr": Quirks(language_after="language", answer_after="<asr_text>"),
    "voxtral": Quirks(
        requires=("mistral_common", "voxtral"),
        options={"model_id": "voxtral", "sampling_rate": SAMPLE_RATE, "format": "wav"},
    ),
    "moss_transcribe_diarize": Quirks("it writes times and speakers, which transcripts lack"),
    "vibevoice_asr": Quirks("it takes audio at 24 kHz"),
    "whisper": Quirks("it has a family of its own, model=whisper"),
    **dict.fromkeys(("seamless_m4t", "seamless_m4t_v2"), _SEAMLESS),
    **dict.fromkeys(("dia", "pop2piano", "vibevoice"), _NO_RECOGNISER),
    **dict.fromkeys(
        ("kyutai_speech_to_text", "voxtral_realtime"), Quirks("it writes a token for each frame, and needs word times")
    ),
}


def quirks_of(hub_config: Any) -> Quirks:
    return _QUIRKS.get(hub_config.model_type, Quirks())
