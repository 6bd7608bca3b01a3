"""What the example programs share for models that write token by token: the loop guard, and Whisper's prompt."""

import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from asr_train.audio.levels import quietest
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.export.examples.languages import AUTO, Detect, LanguageChoice
from asr_train.search.loops import before_the_loop, is_guessing, loop_period, shortest_loop
from asr_train.text.scripts import join

_SHORTEST_RETRY = SAMPLE_RATE  # samples
_SAMPLES_A_FRAME = 320  # of Whisper's encoder


class Answer(NamedTuple):
    """What a model wrote for a clip."""

    tokens: list[int]  # of text
    has_ended: bool  # by itself, and not at a limit
    log_probability: float


class LoopGuard(NamedTuple):
    """Decodes a clip. If the model loops or never ends, each half of the clip is decoded in its place."""

    answer: Callable[[np.ndarray], Answer]
    spell: Callable[[list[int]], str]
    classes: int

    def decode(self, samples: np.ndarray) -> str:
        tokens, has_ended, log_probability = self.answer(samples)
        is_a_guess = is_guessing(log_probability, len(tokens))
        shortest = shortest_loop(self.classes)
        loop_end = next((count for count in range(len(tokens) + 1) if loop_period(tokens[:count], shortest)), None)
        has_failed = loop_end or not has_ended
        if has_failed and not is_a_guess and len(samples) > _SHORTEST_RETRY:
            middle = quietest(samples, len(samples) // 3, 2 * len(samples) // 3)
            return join(map(self.decode, (samples[:middle], samples[middle:])))
        if has_failed:
            tokens = tokens[: before_the_loop(tokens[:loop_end])]
        return " ".join(self.spell(tokens).split())


def without_loops(decode: Callable[[np.ndarray], str], samples: np.ndarray) -> str:
    """The loop guard for a runtime that gives only text, whose words stand in for the tokens."""
    words: dict[str, int] = {}

    def answer(part: np.ndarray) -> Answer:
        spans = re.findall(r"\s*(?:[\u3000-\u9fff]|[^\s\u3000-\u9fff]+)", decode(part))
        return Answer([words.setdefault(span, len(words)) for span in spans], True, 0.0)

    def spell(numbers: list[int]) -> str:
        spans = list(words)
        return "".join(spans[number] for number in numbers)

    return LoopGuard(answer, spell, sys.maxsize).decode(samples)


class WhisperRequest:
    """How Whisper is asked for one clip's text."""

    def __init__(self, decoding: dict[str, Any], named: str | None) -> None:
        """`named` is the user's language."""
        self.whisper = decoding["head"]
        self.language = LanguageChoice(decoding, named)
        if not self.whisper["is_multilingual"] and named not in (None, "en", AUTO):
            raise SystemExit("This model knows only English. Leave out --language.")

    def tokens(self, detect: Detect) -> list[int]:
        """All that comes before the text: any hotwords, the start, the language and the task."""
        tokens = [*self.whisper["prompt"], self.whisper["start"]]
        if self.whisper["is_multilingual"]:
            tokens += [self.whisper["languages"][self.language.choose(detect)], self.whisper["task_token"]]
        return [*tokens, self.whisper["no_timestamps"]]

    def frames(self, samples: np.ndarray) -> int:
        """How many frames the encoder reads: its whole window, unless the model was made to read only the clip."""
        most: int = self.whisper["most_frames"]
        if self.whisper["silent_frames"] is None:
            return most
        return int(min(-(-len(samples) // _SAMPLES_A_FRAME) + self.whisper["silent_frames"], most))
