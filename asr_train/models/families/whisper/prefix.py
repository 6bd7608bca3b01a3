"""The tokens before a Whisper transcript: start, language, task and "no timestamps"."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError, suggest
from asr_train.core.utterance import Utterance
from asr_train.models.language import LanguageRule, LanguageState

# The usual codes of languages that Whisper has under others.
_OTHER_CODES = {"nb": "no", "jv": "jw", "fil": "tl", "iw": "he", "cmn": "zh"}
# The language token is taught only while its probability, among the languages, is below these. Training it further
# would teach the model that all speech is in the data's language.
_ENOUGH = 0.5
_ENOUGH_IF_DETECTED = 0.001  # the starting model has been found to detect that language


def is_multilingual(generation: Any) -> bool:
    return bool(vars(generation).get("is_multilingual"))


def stated_language(generation: Any) -> LanguageState:
    """The language that a generation config names. Our exports may name one that they only prefer."""
    stated = vars(generation)
    if stated.get("preferred_language"):
        return LanguageState(stated["preferred_language"], language_is_prior=True)
    language = stated.get("language") or _forced(generation, "lang_to_id")
    if not (is_multilingual(generation) and isinstance(language, str)):
        return LanguageState()
    return LanguageState(_key(language))


def stated_task(generation: Any) -> str:
    return vars(generation).get("task") or _forced(generation, "task_to_id") or "transcribe"


def _forced(generation: Any, table: str) -> str | None:
    """The name in this table of the generation config whose token is among the `forced_decoder_ids`."""
    forced = [token for _, token in vars(generation).get("forced_decoder_ids") or ()]
    tokens = vars(generation).get(table) or {}
    return next((name for name, token in tokens.items() if token in forced), None)


class Prefixes:
    """Builds the prefix of each row, from the model's generation config."""

    def __init__(self, generation: Any, task: str | None, language_map: Mapping[str, str]) -> None:
        self.start = generation.decoder_start_token_id
        self.no_timestamps = generation.no_timestamps_token_id
        self.multilingual = is_multilingual(generation)
        # An English model's prefix holds neither a language nor a task.
        self.length = 2
        self.tokens = {"en": -1}
        self.tasks = {"transcribe": -1}
        if self.multilingual:
            self.length = 4
            self.tokens = {_key(code): token for code, token in generation.lang_to_id.items()}
            self.tasks = generation.task_to_id
        self.codes = {token: code for code, token in self.tokens.items()}
        self._codes_by_name = _codes_by_name(self.tokens)
        self._codes_by_name |= {_key(name): self._mapped_code(target) for name, target in language_map.items()}
        self.languages = LanguageRule(self._code, self._codes_by_name, detects=self.multilingual)
        self.default_task = task or stated_task(generation)
        self.task_token(None)

    def task_token(self, task: str | None) -> int:
        name = (task or self.default_task).lower()
        if name not in self.tasks:
            raise UserError(f"This Whisper model has no task '{name}'. {suggest(name, self.tasks)}")
        return self.tasks[name]

    def of(self, utterance: Utterance, timed: bool = False) -> list[int]:
        tokens = [self.start]
        if self.multilingual:
            code = self.languages.choose(utterance.language)
            tokens.append(self.tokens[code or "en"])  # a filler has no language
            tokens.append(self.task_token(utterance.task))
        if not timed:
            tokens.append(self.no_timestamps)
        return tokens

    def language_scores(self, first_logits: Tensor) -> list[dict[str, float]]:
        """Each language's log-probability, from [rows, classes] of logits after the start token."""
        return [
            dict(zip(self.codes.values(), row, strict=True)) for row in self._among_languages(first_logits).tolist()
        ]

    def language_logits(self, states: Tensor, weight: Tensor, bias: None) -> Tensor:
        """[rows, width] -> [rows, languages], from the output layer's weight."""
        return F.linear(states, weight.index_select(0, self._tokens_on(states.device)))

    def language_discounts(self, language_logits: Tensor, first_targets: Sequence[int], batch: Batch) -> Tensor:
        """[rows] of zeros, with the gradient of that part of the first target's loss which is not to be trained away.

        With them taken off, a row whose language is likely enough teaches only that a language token comes first.
        """
        places = {token: place for place, token in enumerate(self.codes)}
        limits = []
        for token in first_targets:
            if token not in places:  # the row has no speech
                limits.append(0.0)
            elif self.languages.is_detected_already(self.codes[token]):
                limits.append(-math.log(_ENOUGH_IF_DETECTED))
            else:
                limits.append(-math.log(_ENOUGH))
        chosen = batch.padded([[places.get(token, 0)] for token in first_targets], 0)
        losses = -language_logits.float().log_softmax(1).gather(1, chosen)[:, 0]
        spared = losses.clamp(max=batch.on_device(torch.tensor(limits)))
        return spared - spared.detach()

    def _among_languages(self, first_logits: Tensor) -> Tensor:
        return first_logits.index_select(1, self._tokens_on(first_logits.device)).float().log_softmax(1)

    def _tokens_on(self, device: torch.device) -> Tensor:
        return torch.tensor(list(self.codes)).to(device, non_blocking=True)

    def _code(self, language: str) -> str | None:
        """Whisper's code for a code, a locale or an English name: zh, zh-CN, Chinese."""
        key = _key(language)
        return self._codes_by_name.get(key) or self._codes_by_name.get(key.partition("-")[0])

    def _mapped_code(self, language: str) -> str:
        code = self._code(language)
        if code is None:
            advice = suggest(_key(language), self._codes_by_name)
            raise UserError(f"This model does not know model.language_map's '{language}'. {advice}")
        return code


def _codes_by_name(codes: Collection[str]) -> dict[str, str]:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    other_names = {name: code for name, code in (TO_LANGUAGE_CODE | _OTHER_CODES).items() if code in codes}
    return {code: code for code in codes} | other_names


def _key(language: str) -> str:
    return language.strip("<|>").lower().replace("_", "-")
