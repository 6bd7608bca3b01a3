"""How a client wants its audio decoded, and the transcriber for that."""

import re
import textwrap
from dataclasses import replace
from typing import NamedTuple

from asr_train.core.errors import UserError
from asr_train.data.formats.hotwords import MOST_CHARACTERS
from asr_train.inference.config import with_a_beam
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcribing import OpenModel
from asr_train.serving.limits import Refusal

_LONGEST_PROMPT = 4000  # characters
_MOST_KEYWORDS = 1000
_BETWEEN_PHRASES = re.compile(r"[,;\n，、；。]|[.!?:](?:\s|$)")


class Wishes(NamedTuple):
    """Requests with equal wishes can share a batch."""

    language: str | None = None
    prompt: str = ""
    keywords: tuple[str, ...] = ()
    wants_times: bool = False


def one_language(language: str | None, languages: list[str]) -> str | None:
    named = set(filter(None, [language, *languages]))
    if len(named) > 1:
        raise Refusal("Name one language, or none to have it detected.", "languages")
    return next(iter(named), None)


def transcriber_for(opened: OpenModel, usual: Transcriber, wishes: Wishes) -> Transcriber:
    if len(wishes.prompt) > _LONGEST_PROMPT:
        raise Refusal(f"A prompt may have {_LONGEST_PROMPT:,} characters.", "prompt")
    if len(wishes.keywords) > _MOST_KEYWORDS:
        raise Refusal(f"There may be {_MOST_KEYWORDS:,} keywords.", "keywords")
    try:
        transcriber, _ = opened.in_language(usual, wishes.language)
    except UserError as error:
        raise Refusal(str(error), "language") from error
    phrases = list(wishes.keywords)
    takes_a_prompt = transcriber.told("") is not None
    if not takes_a_prompt:
        for phrase in _BETWEEN_PHRASES.split(wishes.prompt):
            phrases += textwrap.wrap(phrase.strip(), MOST_CHARACTERS)
    config = transcriber.config
    if phrases:
        config = replace(with_a_beam(config, opened.model.named_heads()), hotwords=[*config.hotwords, *phrases])
    transcriber = transcriber.with_options(config, confidence=wishes.wants_times, word_times=wishes.wants_times)
    if takes_a_prompt and wishes.prompt:
        return _told_its_end(transcriber, wishes.prompt)
    return transcriber


def _told_its_end(transcriber: Transcriber, prompt: str) -> Transcriber:
    """Clients send the whole transcript so far, and the protocol keeps as much of its end as fits."""
    while prompt:
        try:
            return transcriber.told(prompt) or transcriber
        except UserError:
            prompt = prompt[len(prompt) // 16 + 1 :]
    raise Refusal("The model's own hotwords leave no room for a prompt.", "prompt")
