"""The `decoding` settings, which a model folder stores as its defaults."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from asr_train.core.errors import UserError, suggest
from asr_train.core.schema import Count, NonNegative, Range, Share, build, up_to
from asr_train.data.formats.hotwords import MOST_CHARACTERS, MOST_PHRASES
from asr_train.inference.methods import METHODS, biased_method, heads_used, methods_with
from asr_train.search.token_lm import is_of_tokens
from asr_train.storage.files import checksum
from asr_train.storage.local_paths import is_label

OFFLINE_CHUNK_MS = 1000  # unless one is given, for a model that must decode its last seconds again for each chunk
# The settings that act only together with another: that one's key, and its name in a message.
_NEEDS = {
    "lm_weight": ("lm", "language model"),
    "word_bonus": ("lm", "language model"),
    "hotword_weight": ("hotwords", "hotwords"),
    "endpoint_ms": ("chunk_ms", "chunk size"),
}
# The settings that no method has to list. `DecodingConfig` and the transcriber say which of them go together.
_GENERAL = (
    "method",
    "lm",
    "hotwords",
    "spellings",
    "chunk_ms",
    "lm_weight",
    "word_bonus",
    "endpoint_ms",
    "speech_detector",
)
_MOST_PATHS = 1000
_NARROW_BEAM = 5


@dataclass(frozen=True)
class DecodingConfig:
    method: str = "greedy"
    beam: Count = 8
    ctc_weight: Share = 0.5  # in rescoring
    # attention_beam divides scores by the length to this power.
    length_penalty: Annotated[float, Range("a number from 0 to 50", 0, 50)] = 1.0
    lm: str | None = None
    lm_weight: NonNegative = 0.5
    word_bonus: float = 0.0
    hotwords: list[str] = field(default_factory=list)
    hotword_weight: Annotated[float, Range("a number from 0 to 20", 0, 20)] = 1.0
    spellings: dict[str, str] = field(default_factory=dict)  # the term that is written for each phrase
    chunk_ms: Annotated[int, up_to(60_000)] | None = None
    endpoint_ms: Count = 1200  # without a token, after which a stream's segment ends
    speech_detector: bool | None = None  # None is on, unless a run finds that its clips are not speech

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise UserError(f"decoding.method: there is no method '{self.method}'. {suggest(self.method, METHODS)}")
        if self.has_lexicon and "lm" not in METHODS[self.method].settings:
            able = ", ".join(methods_with("lm"))
            raise UserError(
                f"A language model of words acts in {able}, not in {self.method}. Choose one of those, or make one of "
                "tokens with `asr-train adapt`."
            )
        if self.word_bonus and is_of_tokens(self.lm):
            raise UserError("word_bonus acts only with a language model of words, in an ARPA file. Leave it out.")
        if self.beam > _MOST_PATHS:
            raise UserError(f"The beam is {self.beam}, and may be at most {_MOST_PATHS}.")
        if len(self.hotwords) > MOST_PHRASES:
            raise UserError(f"There may be {MOST_PHRASES:,} hotwords. Keep those that the model misses.")
        for phrase in self.hotwords:
            if not 0 < len(phrase) <= MOST_CHARACTERS:
                raise UserError(
                    f"The hotword '{phrase[:20]}' has {len(phrase)} characters, and may have 1 to {MOST_CHARACTERS}."
                )

    def identity(self) -> dict[str, Any]:
        """All that decides its transcripts. A language model goes by its contents, and not by its place."""
        values = asdict(self)
        if self.lm:
            values["lm"] = checksum(Path(self.lm))
        return values

    @property
    def has_lexicon(self) -> bool:
        """Whether it has a language model of words, which allows no others."""
        return bool(self.lm) and not is_of_tokens(self.lm)

    @property
    def detects_speech(self) -> bool:
        """Whether only speech gets text."""
        return self.speech_detector is not False

    @property
    def most_hypotheses(self) -> int:
        if "beam" in METHODS[self.method].settings:
            return self.beam
        return 1


def stored_decoding(stored: Mapping[str, Any], folder: Path, changes: Mapping[str, Any]) -> DecodingConfig:
    """A model folder's settings with some changed. A method that cannot use its language model goes without."""
    values = dict(stored)
    if values.get("lm") and not is_label(values["lm"]):
        values["lm"] = str(folder / values["lm"])
    method = METHODS.get(changes.get("method", ""))
    if method and "lm" not in method.settings and not is_of_tokens(values.get("lm")):
        values["lm"] = None
    for key, value in changes.items():
        if value != "none":
            values[key] = value
        elif key == "hotwords":
            values[key] = []
            values["spellings"] = {}
        else:
            values[key] = None
    config = build(DecodingConfig, values)
    if config.lm and is_label(config.lm):
        raise UserError(
            "This model decodes with a language model that it does not hold. Name that with --lm, or pass --lm none."
        )
    for key in changes:
        _require_an_effect(key, config)
    return config


def with_a_beam(config: DecodingConfig, heads: Iterable[str]) -> DecodingConfig:
    """The same decoding, with a narrow beam if it has none. A length penalty would favour invented words."""
    if "beam" in METHODS[config.method].settings:
        return config
    head = next(iter(heads_used(config.method, heads)), "")
    return replace(config, method=biased_method(head) or config.method, beam=_NARROW_BEAM, length_penalty=0.0)


def apart_for_streams(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A call's settings in two parts: those of all decoding, and those of a stream alone."""
    others = dict(settings)
    of_streams: dict[str, Any] = {key: others.pop(key) for key in ("chunk_ms", "endpoint_ms") if key in others}
    return others, of_streams


def goes_with(key: str, method: str) -> bool:
    """Whether a method can have a setting: one that it lists, or that none does."""
    takers = methods_with(key.replace("lm_weight", "lm").replace("word_bonus", "lm"))
    return not takers or method in takers


def _require_an_effect(key: str, config: DecodingConfig) -> None:
    if key in _NEEDS:
        other_key, other_name = _NEEDS[key]
        if not getattr(config, other_key):
            raise UserError(f"{key} has no effect with no {other_name}. Give that too, or leave it out.")
    if key in _GENERAL or key in METHODS[config.method].settings:
        return
    if key == "hotword_weight":
        raise UserError(f"{key} acts only in {', '.join(methods_with(key))}; a prompt has none. Leave it out.")
    methods = " or ".join(methods_with(key))
    raise UserError(f"{key} has no effect with the method {config.method}. Change that to {methods}, or leave it out.")
