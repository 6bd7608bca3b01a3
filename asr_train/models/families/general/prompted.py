"""What encoder-decoders and audio LLMs share: a prompt from their processor, and the ways in which an answer ends."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE, Utterance
from asr_train.models import hub
from asr_train.models.contract import EXPORT_RECIPE, Request
from asr_train.models.families.general.adapter import Adapter
from asr_train.models.families.general.prompts import LANGUAGE_ARGUMENTS, Prompter
from asr_train.models.families.general.quirks import quirks_of
from asr_train.models.heads.autoregressive import Autoregressive
from asr_train.models.heads.base import Head, Search
from asr_train.models.outputs import Encoded
from asr_train.search.generation import Generation
from asr_train.search.hypothesis import BeamSettings, Hypothesis
from asr_train.storage.files import read_json
from asr_train.text.recogniser_tokenizer import RecogniserTokenizer
from asr_train.text.tokenizers import Tokenizer

IGNORED = -100  # as a label


class Answering(Autoregressive):
    """A subclass has `start_sampling`."""

    other_ends: list[int]
    answer_after: int | None

    def start_generation(self, encoded: Encoded, batch: Batch) -> Generation:
        generation = self.start_sampling(encoded, batch)

        def with_one_end(logits: Tensor) -> Tensor:
            for other in self.other_ends:
                logits[:, self.end] = logits[:, self.end].maximum(logits[:, other])
                logits[:, other] = -torch.inf
            return logits

        return generation._replace(
            logits=with_one_end(generation.logits), advance=lambda *given: with_one_end(generation.advance(*given))
        )

    def greedy(self, encoded: Encoded, batch: Batch) -> list[list[Hypothesis]]:
        return self._answers(super().greedy(encoded, batch))

    def beam_search(self, settings: BeamSettings, tokenizer: Tokenizer) -> Search:
        search = super().beam_search(settings, tokenizer)
        return lambda encoded, batch: self._answers(search(encoded, batch))

    def _answers(self, found: list[list[Hypothesis]]) -> list[list[Hypothesis]]:
        def answer(tokens: list[int]) -> list[int]:
            if self.answer_after in tokens:
                return tokens[tokens.index(self.answer_after) + 1 :]
            return tokens

        return [[each._replace(tokens=answer(each.tokens)) for each in row] for row in found]


class Prompted(Adapter):
    is_prompted = True
    longest_clip = 30 * SAMPLE_RATE
    tokenizer: RecogniserTokenizer
    head: Answering

    @property
    def takes_language(self) -> bool:
        return self.prompter.language_argument is not None

    def named_heads(self) -> dict[str, Head]:
        return {"decoder": self.head}

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return (samples <= self.longest_clip) & super().fits(samples, tokens, repeats)

    def check_labels(self, languages: Collection[str | None], tasks: Collection[str | None], training: bool) -> None:
        super().check_labels(languages, tasks, training)
        self.prompter.check(languages, training)

    def _build(self, part: hub.Part) -> None:
        """A subclass has made its head."""
        quirks = quirks_of(part.config)
        inner = self.tokenizer.inner
        self.processor.tokenizer = inner  # which may have grown
        if not self.config.language and (file := part.place.file(EXPORT_RECIPE)):
            options = read_json(file).get("options", {})
            language = next((str(options[name]) for name in LANGUAGE_ARGUMENTS if name in options), None)
            self.config = replace(self.config, language=language)
        self.prompter = Prompter(self.processor, quirks, self.config.language)
        stated: Any = self.network.generation_config.eos_token_id
        ends = [each for each in np.ravel(stated).tolist() if each is not None] or [inner.eos_token_id]
        self.head.end = inner.eos_token_id if inner.eos_token_id in ends else ends[-1]
        self.head.other_ends = [each for each in ends if each != self.head.end]
        self.head.answer_after = inner.convert_tokens_to_ids(quirks.answer_after) if quirks.answer_after else None

    def _asked(self, samples: np.ndarray, utterance: Utterance) -> dict[str, Tensor]:
        request = self.prompter.request(utterance.language, utterance.prompt)
        if self.tokenizer.holds_a_special_token(request.options.get("prompt", "")):
            raise UserError(f"The prompt of {utterance.id} holds one of the model's special tokens. Take that out.")
        return request.inputs(self.processor, samples)

    def _request(self) -> Request:
        return self.prompter.request()

    def _save_processor(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)
