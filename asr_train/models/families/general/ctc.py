"""Models with a CTC head: Parakeet, Granite, w2v-BERT, MMS and the other relatives of wav2vec2."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asr_train.core.errors import UserError, suggest
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models import hf, hub, vocabulary
from asr_train.models.families import letters
from asr_train.models.families.general.features import ClipInputs
from asr_train.models.families.general.framewise import Framewise
from asr_train.models.heads.base import Head
from asr_train.models.heads.own_methods import OwnCtc
from asr_train.models.language import AUTO
from asr_train.models.store.weights import read_safetensors
from asr_train.text.languages import language_code
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer, as_stock
from asr_train.text.tokenizers import Tokenizer


class PretrainedCtc(Framewise):
    auto_classes = ("AutoModelForCTC",)
    has_default_adapter = False  # whether nobody chose its adapter

    @classmethod
    def tokenizer_of(cls, part: hub.Part, adapter: str | None) -> Tokenizer:
        letters.require_ctc_head(part)
        theirs = part.read("AutoTokenizer")
        if not isinstance(theirs, hf.transformers().Wav2Vec2CTCTokenizer):
            return super().tokenizer_of(part, adapter)
        adapter = _adapter_for(part, adapter)
        if not adapter:
            return letters.from_stock(theirs, part.config.vocab_size, part.source)
        theirs = part.read("AutoTokenizer", target_lang=adapter)
        return letters.from_stock(theirs, len(theirs.encoder), part.source)

    @property
    def blank(self) -> int:
        return int(getattr(self.network.config, "blank_token_id", self.network.config.pad_token_id))

    @property
    def speech_encoder(self) -> nn.Module:
        if self.network.base_model is self.network:
            return self.network.get_encoder()
        return self.network.base_model

    def require_language(self, language: str) -> None:
        adapter = self.state.adapter
        if adapter and language == AUTO:
            raise UserError("MMS cannot detect the language. Name it, such as eng.")
        if not adapter:
            super().require_language(language)
        elif not (self._is_own_language(language) or self.settings_for_language(language)):
            raise UserError(
                f"This model does not know the language '{language}': it has only the adapter {adapter} left. "
                "Choose the published MMS, or name no language."
            )

    def settings_for_language(self, language: str) -> dict[str, Any]:
        has_other_adapters = self.state.adapter and not self.is_stored
        if has_other_adapters and language != AUTO and not self._is_own_language(language):
            return {"language": language}
        return {}

    def _is_own_language(self, language: str) -> bool:
        own = [each for each in (self.state.adapter, self.default_language) if each]
        if "-" in language and language_code(language) and len(language.partition("-")[0]) == 3:
            return language in own  # it names one of a language's several adapters
        return language in own or language_code(language) in set(filter(None, map(language_code, own)))

    def check_labels(self, languages: Collection[str | None], tasks: Collection[str | None], training: bool) -> None:
        super().check_labels(languages, tasks, training)
        others = sorted(each for each in languages if each and not self._is_own_language(each))
        if training and others and self.has_default_adapter:
            raise UserError(
                f"Some utterances are in '{others[0]}', and a run trains one of MMS's adapters. "
                "Choose it with model.language."
            )

    def learn_state(self, target_tokens: Callable[[], set[int | None]], start: Mapping[str, Any]) -> None:
        theirs = start.get("adapter")
        if self.has_default_adapter and theirs not in (None, self.state.adapter):
            raise UserError(f"The model in init_from.path has the adapter {theirs}. Set model.language={theirs} too.")

    def named_heads(self) -> dict[str, Head]:
        return {"ctc": self.head}

    def stock_inputs(self, clip: ClipInputs, tokens: Sequence[int]) -> tuple[dict[str, Tensor], Tensor]:
        return {}, torch.tensor([tokens], dtype=torch.long)

    def _build(self, part: hub.Part) -> None:
        super()._build(part)
        self.head = OwnCtc(self.blank)
        self.head.frame_seconds = self.hop / SAMPLE_RATE

    def _states(self, inputs: dict[str, Tensor], clips: Sequence[ClipInputs]) -> tuple[Tensor, Tensor]:
        frames = self.output_frames(torch.tensor([clip.samples for clip in clips]))
        return self.network(**inputs).logits.float().log_softmax(-1), frames

    def _load(self, part: hub.Part) -> Any:
        self.is_headless = part.has_weights and not letters.has_ctc_head(part)
        if self.is_headless:
            vocabulary.set_size(part.config, len(self.tokenizer) + 1)
            part.config.pad_token_id = len(self.tokenizer)
            return part.network(self.auto_class, new=self.vocabulary_axes)
        if not part.has_weights:
            return part.network(self.auto_class)
        if not self.is_stored:
            self._choose_adapter(part)
        if not (self.state.adapter and _has_adapters(part)):
            return super()._load(part)
        network = part.network(self.auto_class)
        _load_adapter(network, part, self.state.adapter)
        return network

    def _choose_adapter(self, part: hub.Part) -> None:
        wanted = self.config.adapter or self.state.adapter or self.default_language
        adapter = _adapter_for(part, wanted)
        self.has_default_adapter = bool(adapter) and not wanted
        self.state = replace(self.state, adapter=adapter or self.config.adapter)

    def _take_vocabulary(self, part: hub.Part) -> bool:
        return self.is_headless or super()._take_vocabulary(part)

    def _set_blank(self, token: int) -> None:
        self.network.config.pad_token_id = token
        if hasattr(self.network.config, "blank_token_id"):
            self.network.config.blank_token_id = token
        if self.network.can_generate():
            self.network.generation_config.pad_token_id = token

    @property
    def _spells_as_wav2vec2(self) -> bool:
        is_ours = not isinstance(self.tokenizer, PretrainedTokenizer)
        return is_ours and self._processor_class.__name__.startswith("Wav2Vec2")

    def _export_obstacle(self) -> str | None:
        if self._spells_as_wav2vec2:
            return letters.obstacle(self.tokenizer)
        return super()._export_obstacle()

    def _save_processor(self, folder: Path) -> None:
        if self._spells_as_wav2vec2:
            tokenizer = letters.as_stock(self.tokenizer, self.blank, folder)
        else:
            tokenizer = as_stock(self.tokenizer, "<pad>")
        self._processor_class(self.extractor, tokenizer).save_pretrained(folder)


def _has_adapters(part: hub.Part) -> bool:
    return bool(vars(part.config).get("adapter_attn_dim"))


def _adapter_for(part: hub.Part, language: str | None) -> str | None:
    """The adapter of MMS, which has one and a vocabulary for each language. None for other models and tuned ones."""
    if not _has_adapters(part):
        return None
    theirs = part.read("AutoTokenizer")
    if not theirs.target_lang:
        return None

    if language in (None, AUTO):
        return str(theirs.target_lang)
    if language in theirs.vocab:
        return language
    code = language_code(str(language))
    matching = sorted(adapter for adapter in theirs.vocab if code and language_code(adapter) == code)
    if len(matching) != 1:
        raise UserError(
            f"{part.source} has no adapter for '{language}'. Their names begin with a code of three letters. "
            f"{suggest(str(language), matching or theirs.vocab)} Name it with model.language, --language or, for a "
            "teacher, objective.language. To start a new language from another one's, set model.adapter."
        )
    return str(matching[0])


def _load_adapter(network: Any, part: hub.Part, language: str) -> None:
    name = f"adapter.{language}.safetensors"
    file = part.place.file(name)
    if not file:
        if language == part.read("AutoTokenizer").target_lang:  # the weights of the model itself
            return
        raise UserError(f"{part.source} lacks {name}. Choose another language, or put that file there.")
    stored = read_safetensors(file)
    if set(stored) != {key for key in network.state_dict() if ".adapter_layer." in key or key.startswith("lm_head.")}:
        raise UserError(f"{name} does not hold just the adapters and the head of {part.source}. Restore it.")
    for key, value in stored.items():
        vocabulary.set_weight(network, key, nn.Parameter(value.to(torch.float32, copy=True)))
    vocabulary.set_size(network.config, len(stored["lm_head.weight"]))
