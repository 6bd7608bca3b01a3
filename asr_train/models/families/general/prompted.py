"""What encoder-decoders and audio LLMs share: a prompt from their processor, and the ways in which an answer ends."""

import inspect
import re
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE, Utterance
from asr_train.models import hf, hub
from asr_train.models.contract import PLAIN_REQUEST, Request
from asr_train.models.families.general.adapter import LANGUAGE_ARGUMENTS, Adapter
from asr_train.models.families.general.features import SHORTEST, ClipFeaturiser
from asr_train.models.families.general.quirks import Quirks, quirks_of
from asr_train.models.heads.autoregressive import Autoregressive
from asr_train.models.heads.base import Head
from asr_train.models.language import AUTO, LanguageRule
from asr_train.models.outputs import Encoded
from asr_train.search.generation import Generation
from asr_train.search.hypothesis import Hypothesis, SearchOptions
from asr_train.text.languages import language_code
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer

IGNORED = -100  # as a label

_REQUEST = "apply_transcription_request"
_ASSUMED = "en"  # by a model that must be told some language


class Prompter:
    """Words the request that asks a model's own processor for a clip's features and its prompt."""

    def __init__(self, processor: Any, quirks: Quirks) -> None:
        self.processor = processor
        self.quirks = quirks
        self.has_request = hasattr(processor, _REQUEST)
        self.method = PLAIN_REQUEST.method
        self.options = PLAIN_REQUEST.options | {"return_attention_mask": True}
        if self.has_request:
            self.method = _REQUEST
            self.options = {"return_tensors": "pt"}
        self.options |= quirks.options
        parameters = inspect.signature(getattr(processor, self.method)).parameters
        self.takes_prompt = "prompt" in parameters
        self.language_argument = next((name for name in LANGUAGE_ARGUMENTS if name in parameters), "")
        assumed = None
        if self.language_argument and parameters[self.language_argument].default is not None:
            assumed = _ASSUMED
        self.needs_language = assumed is not None or quirks.answer_after is not None
        self._known: dict[str, str | None] = {}
        self.languages: LanguageRule | None = None
        if self.language_argument:
            self.languages = LanguageRule(self._as_known, detects=bool(self.detectable), assumed=assumed)

    @property
    def detectable(self) -> dict[str, str]:
        """By code, the name of each language that the model may write before its answer."""
        if not self.quirks.language_after:
            return {}
        return getattr(inspect.getmodule(type(self.processor)), "LANGUAGE_CODE_TO_NAME", {})

    def request(self, language: str | None = None, prompt: str | None = None) -> Request:
        options = dict(self.options)
        if prompt and self.takes_prompt:
            options["prompt"] = prompt
        chosen = self.languages and self.languages.choose(language)
        if chosen:
            options[self.language_argument] = chosen
        return Request(self.method, options, self.quirks.answer_after)

    def _as_known(self, language: str) -> str | None:
        """The language in a form that the processor accepts, such as zh for zh-CN."""
        if language not in self._known:
            forms = [language, re.split("[-_]", language)[0].lower()]
            if language_code(language) in self.detectable:  # so that it is spelt as a detected one is
                forms.insert(0, str(language_code(language)))
            self._known[language] = next(filter(self._accepts, forms), None)
        return self._known[language]

    def _accepts(self, language: str) -> bool:
        request = Request(self.method, self.options | {self.language_argument: language})
        try:
            with hf.quietly():
                request.inputs(self.processor, np.zeros(SHORTEST, np.float32))
        except ValueError:
            return False
        return True


class PromptingFeaturiser(ClipFeaturiser):
    """Makes a clip's features and its prompt with the model's processor. A subclass tells the two apart."""

    def __init__(self, prompter: Prompter, tokenizer: PretrainedTokenizer) -> None:
        self.prompter = prompter
        self.tokenizer = tokenizer

    def _processed(self, samples: np.ndarray, utterance: Utterance) -> dict[str, Tensor]:
        request = self.prompter.request(utterance.language, utterance.prompt)
        if self.tokenizer.holds_a_special_token(request.options.get("prompt", "")):
            raise UserError(f"The prompt of {utterance.id} holds one of the model's special tokens. Take that out.")
        return request.inputs(self.prompter.processor, samples)


class Answering(Autoregressive):
    """A decoder with several end tokens, whose answer may follow a preamble. A subclass has `start_sampling`."""

    other_ends: list[int]
    answer_after: int | None

    def start_generation(self, encoded: Encoded, batch: Batch) -> Generation:
        generation = self.start_sampling(encoded, batch)

        def with_one_end(logits: Tensor) -> Tensor:
            for other in self.other_ends:
                logits[:, self.end] = logits[:, self.end].maximum(logits[:, other])
                logits[:, other] = -torch.inf
            return logits

        def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
            return with_one_end(generation.advance(tokens, parents))

        return generation._replace(logits=with_one_end(generation.logits), advance=advance)

    def search(self, encoded: Encoded, batch: Batch, options: SearchOptions) -> list[list[Hypothesis]]:
        found = super().search(encoded, batch, options)
        return [[each._replace(tokens=self._answer(each.tokens)) for each in row] for row in found]

    def _answer(self, tokens: list[int]) -> list[int]:
        """The tokens after the preamble, if there is one."""
        if self.answer_after in tokens:
            return tokens[tokens.index(self.answer_after) + 1 :]
        return tokens


class Prompted(Adapter):
    """A model that writes its transcript after a prompt."""

    is_prompted = True
    processor_reader = "AutoProcessor"
    longest_clip = 30 * SAMPLE_RATE
    tokenizer: PretrainedTokenizer
    head: Answering

    def named_heads(self) -> dict[str, Head]:
        return {"decoder": self.head}

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return (samples <= self.longest_clip) & super().fits(samples, tokens, repeats)

    def language_scores(self, batch: Batch, encoded: Encoded) -> list[dict[str, float]]:
        """Lets the model begin its answer unprompted. The first token of a language's name stands for the language."""
        unprompted = [replace(row, utterance=row.utterance._replace(language=AUTO)) for row in batch.rows]
        if tuple(unprompted) != batch.rows:
            batch = replace(batch, rows=tuple(unprompted))
            encoded = self.with_prompts(encoded, batch)
        names = self.prompter.detectable
        preambles = [self.tokenizer.plain(f"{self.prompter.quirks.language_after} {name}") for name in names.values()]
        shared = [tokens[0] for tokens in takewhile(_are_equal, zip(*preambles, strict=False))]
        generation = self.head.start_sampling(encoded, batch)
        logits = generation.logits
        for token in shared:
            logits = generation.advance(batch.padded([[token]] * len(batch.rows), 0)[:, 0], None)
        scores = logits[:, [tokens[len(shared)] for tokens in preambles]].log_softmax(1)
        return [dict(zip(names, row, strict=True)) for row in scores.tolist()]

    def with_prompts(self, encoded: Encoded, batch: Batch) -> Encoded:
        return encoded._replace(prompts=self.clips_of(batch))

    def _create_prompter(self, part: hub.Part) -> Prompter:
        self.processor.tokenizer = self.tokenizer.inner  # which may have grown
        self.prompter = Prompter(self.processor, quirks_of(part.config))
        self._take_languages(self.prompter.languages, part)
        return self.prompter

    def _set_ends(self) -> None:
        """Tells the head which tokens end an answer, and which one ends a preamble."""
        inner = self.tokenizer.inner
        stated: Any = self.network.generation_config.eos_token_id
        ends = [each for each in np.ravel(stated).tolist() if each is not None]
        self.head.end = inner.eos_token_id
        if ends and inner.eos_token_id not in ends:
            self.head.end = ends[-1]
        self.head.other_ends = [each for each in ends if each != self.head.end]
        self.head.answer_after = None
        if self.prompter.quirks.answer_after:
            self.head.answer_after = inner.convert_tokens_to_ids(self.prompter.quirks.answer_after)

    def _request(self) -> Request:
        return self.prompter.request()

    def _save_processor(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)


def _are_equal(tokens: tuple[int, ...]) -> bool:
    return len(set(tokens)) == 1
