"""What the adapters of all kinds share: loading, freezing, and encoding without a trace of the batch."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from asr_train.core import private_apis
from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.prefixes import has_prefix, plain_name
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models import hf, hub, vocabulary
from asr_train.models.contract import EXPORT_RECIPE, PLAIN_REQUEST, Origin, Request, StockExport
from asr_train.models.families.general.config import GeneralConfig, GeneralState
from asr_train.models.families.general.features import SHORTEST, ClipFeaturiser, ClipInputs, ClipMasker, joined
from asr_train.models.families.pretrained import Pretrained
from asr_train.models.language import LanguageRule
from asr_train.models.outputs import Encoded, stacked
from asr_train.storage.files import read_json
from asr_train.text.tokenizers import Tokenizer

LANGUAGE_ARGUMENTS = ("language", "source_language")  # of processors


class Adapter(Pretrained):
    """A recogniser from transformers under our contract. Each kind of recogniser has a subclass."""

    state_class = GeneralState
    config: GeneralConfig
    state: GeneralState
    auto_classes: ClassVar[tuple[str, ...]]  # of transformers, which load models of this kind
    is_prompted: ClassVar[bool] = False
    processor_reader: ClassVar[str] = "AutoFeatureExtractor"
    own_inputs: ClassVar[tuple[str, ...]] = ("decoder_",)  # prefixes of the inputs that its processor does not make

    def __init__(self, config: GeneralConfig, tokenizer: Tokenizer, origin: Origin, part: hub.Part) -> None:
        super().__init__(config, tokenizer, origin)
        part.set_dropout(config.dropout)
        part.turn_off_masks()
        self.auto_class = self.auto_class_for(part.config)
        self.is_stored = origin.folder is not None
        self.processor = part.read(self.processor_reader)
        self.extractor = getattr(self.processor, "feature_extractor", self.processor)
        if self.extractor.sampling_rate != SAMPLE_RATE:
            raise ValueError(f"it takes audio at {self.extractor.sampling_rate} Hz, and not at {SAMPLE_RATE}")
        self.vocabulary_axes = vocabulary.axes(self.auto_class, part.config)
        self.vocabulary_weights = tuple(f"network.{name}" for name in self.vocabulary_axes)
        self.network: Any = self._load(part)
        self._take_over(part)
        for module in self.network.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.forward = partial(_with_fixed_statistics, module)  # type: ignore[method-assign]
        self.layers = list(_repeated_layers(self.network))
        self._choose_what_is_trained()
        self.clip_featuriser = self._create_featuriser(part)
        self._build(part)
        short = self.clip_featuriser.of_silence(SHORTEST)
        long = self.clip_featuriser.of_silence(3 * SAMPLE_RATE)
        bins = getattr(self.extractor, "num_mel_bins", None) or self.extractor.feature_size
        self.masker = ClipMasker(config.specaugment, short, long, bins)

    @classmethod
    def auto_class_for(cls, hub_config: Any) -> str:
        """The name of the class that loads this model. Empty if the model is of another kind."""
        for name in cls.auto_classes:
            auto_class = getattr(hf.transformers(), name, None)  # older versions lack some
            if auto_class and private_apis.auto_class_accepts(auto_class, hub_config):
                return name
        return ""

    @classmethod
    def tokenizer_of(cls, part: hub.Part, adapter: str | None) -> Tokenizer:
        """The tokenizer of the source. `adapter` names one of MMS's, each of which has its own."""
        return part.tokenizer(leading_space=False)

    @abstractmethod
    def _build(self, part: hub.Part) -> None:
        """Makes the head."""

    @property
    @abstractmethod
    def speech_encoder(self) -> nn.Module: ...

    @abstractmethod
    def _states(self, inputs: dict[str, Tensor], clips: Sequence[ClipInputs]) -> tuple[Tensor, Tensor]:
        """Runs the encoder on the clips' joined inputs. Returns [rows, frames, width], and [rows] on the host."""

    @abstractmethod
    def stock_inputs(self, clip: ClipInputs, tokens: Sequence[int]) -> tuple[dict[str, Tensor], Tensor]:
        """The arguments of the network's own forward pass for this transcript besides the audio, and its labels."""

    @abstractmethod
    def _save_processor(self, folder: Path) -> None: ...

    def featuriser(self) -> ClipFeaturiser:
        return self.clip_featuriser

    def clips_of(self, batch: Batch) -> list[ClipInputs]:
        """The inputs of each row, with SpecAugment in training."""
        clips = batch.inputs_for(self.clip_featuriser)
        if not self.training:
            return list(clips)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return [self.masker(clip, row.seed) for clip, row in zip(clips, batch.rows, strict=True)]

    def encode_batch(self, batch: Batch, for_search: bool = False) -> Encoded:
        clips = self.clips_of(batch)
        if not self.state.clip_by_clip:
            return self.encode_together(clips, batch)
        encoded = stacked([self.encode_together([clip], batch) for clip in clips])
        states = encoded.states
        if self.training:  # sharded ranks must call each block equally often
            for _ in range(len(clips), batch.most_rows):
                idle = self.encode_together([self.clip_featuriser.of_silence(SHORTEST)], batch)
                states = states + 0 * idle.states.sum(dtype=torch.float32).to(states.dtype).sign()
        return encoded._replace(states=states)

    def encode_together(self, clips: Sequence[ClipInputs], batch: Batch) -> Encoded:
        inputs = {name: batch.on_device(joined([clip.audio[name] for clip in clips])) for name in clips[0].audio}
        return Encoded(*self._states(inputs, clips), prompts=clips)

    def freeze_unused(self) -> None:
        """Freezes the weights that the loss does not depend on, since every engine would wait for their gradients."""
        for name, weight in self.weights().items():
            if has_prefix(name, self.state.unused_weights):
                weight.requires_grad_(False)

    def blocks(self) -> list[nn.Module]:
        return self.layers

    def repeated_blocks(self) -> list[nn.Module]:
        if self.state.clip_by_clip:
            return self.layers
        return []

    def cost(self, samples: np.ndarray) -> np.ndarray:
        if self.masker.is_padded:
            return -(-samples // self.longest_clip) * self.longest_clip
        return samples

    def lr_scale(self, weight: str) -> float:
        is_new = ".lora_" in weight or (self._has_a_new_output and weight in self.vocabulary_weights)
        if is_new:
            return self.config.new_lr_scale
        return 1.0

    def default_excludes(self) -> list[str]:
        if self.config.lora.rank or self.config.freeze_encoder:
            return self._frozen_pretrained()
        return []

    @property
    def tracing_obstacle(self) -> str:
        return "its features are computed by transformers, outside any graph"

    def transformers_export(self) -> StockExport:
        def predict(batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
            (clip,) = self.clips_of(batch)
            inputs, _ = self.stock_inputs(clip, ())
            own = {name: each for name, each in inputs.items() if name.startswith(self.own_inputs)}
            return own, self.network(**clip.audio | inputs).logits.log_softmax(-1)

        adapter_obstacle = None
        if self._confuses_peft:
            adapter_obstacle = "peft cannot load this architecture"
        return StockExport(
            self.network,
            self.auto_class,
            self.sources["network"],
            self._save_processor,
            predict,
            new_vocabulary=self.state.new_rows or bool(self.state.adapter),
            revision=self.revisions.get("network"),
            obstacle=self._export_obstacle(),
            request=self._request(),
            adapter_obstacle=adapter_obstacle,
        )

    def _create_featuriser(self, part: hub.Part) -> ClipFeaturiser:
        return ClipFeaturiser(self.extractor)

    def _take_languages(self, rule: LanguageRule | None, part: hub.Part) -> None:
        self.languages = rule
        state = self.language_state
        if not (self.config.language or state.language):
            state = replace(state, language=_language_of_export(part))
        self.set_language_state(state)

    def _request(self) -> Request:
        return PLAIN_REQUEST

    def _export_obstacle(self) -> str | None:
        return None

    @property
    def _has_a_new_output(self) -> bool:
        """Whether its output layer is new or has grown. A decoder's would forget too much at a higher rate."""
        return not self.is_prompted and self.state.new_rows

    def _load(self, part: hub.Part) -> Any:
        if self.config.adapter:
            raise UserError(f"model.adapter names one of MMS's adapters, and {part.source} has none. Remove it.")
        return part.network(self.auto_class)

    def _take_over(self, part: hub.Part) -> None:
        """Gives the loaded network its generation config and the run's vocabulary, and records its source."""
        part.config = self.network.config
        if part.place.file("generation_config.json"):
            self.network.generation_config = part.read("GenerationConfig")
        if part.has_weights:
            new_rows = self._take_vocabulary(part)
            self.state = replace(self.state, new_rows=new_rows)
        settings = [self.processor]
        if self.network.can_generate():
            settings.append(self.network.generation_config)
        self._adopt("network", part, *settings)
        if self.config.new_head:
            self.pretrained -= set(self.vocabulary_weights)

    def _take_vocabulary(self, part: hub.Part) -> bool:
        """Gives the source's network the rows that the run's tokenizer needs. Returns whether it lacked any."""
        own = self.tokenizer_of(part, self.state.adapter)
        more = len(self.tokenizer) - len(own)
        if more:
            vocabulary.VocabularyChange(own, self.tokenizer).apply_to(self.network, self.vocabulary_axes)
            vocabulary.set_size(part.config, vocabulary.size_of(part.config) + more)
        return more > 0

    def _choose_what_is_trained(self) -> None:
        config = self.config
        self._adapt_layers()
        if config.freeze_encoder:
            for name, weight in self.speech_encoder.named_parameters():
                weight.requires_grad_(".adapter_layer." in name)  # MMS's adapters are meant to be trained alone
        if config.freeze_feature_extractor and self.has_feature_extractor:
            self.network.freeze_feature_encoder()
        trains_its_vocabulary = self.state.new_rows or not (config.lora.rank or self.is_prompted)
        if trains_its_vocabulary:
            for name, weight in self.network.named_parameters(remove_duplicate=False):
                if plain_name(name) in self.vocabulary_axes:
                    weight.requires_grad_(True)
        self.freeze_unused()

    @property
    def has_feature_extractor(self) -> bool:
        """Whether it starts with convolutions over the waveform, which transformers can freeze."""
        return hasattr(self.network, "freeze_feature_encoder")

    @property
    def _confuses_peft(self) -> bool:
        """Whether peft would look for token embeddings that it lacks, as Granite does though its weights are tied."""
        return not self.is_prompted and getattr(self.network.config, "tie_word_embeddings", False)

    def _adapt_layers(self) -> None:
        """Adds LoRA, if the config asks for it."""
        adapted = self.layers
        if self.config.freeze_encoder:
            in_encoder = set(self.speech_encoder.modules())
            adapted = [layer for layer in adapted if layer not in in_encoder]
        if self.config.lora.rank and not adapted:
            raise UserError("With model.freeze_encoder, this model has no block left for LoRA. Remove one of the two.")
        if self._confuses_peft:
            self.network.config.tie_word_embeddings = False
            self._add_lora(self.network, adapted)
            self.network.config.tie_word_embeddings = True
        else:
            self._add_lora(self.network, adapted)


def _language_of_export(part: hub.Part) -> str | None:
    """The language that a source remembers, if it is one of our exports."""
    file = part.place.file(EXPORT_RECIPE)
    if not file:
        return None
    options = read_json(file).get("options", {})
    return next((str(options[name]) for name in LANGUAGE_ARGUMENTS if name in options), None)


def _repeated_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The layers that transformers itself would recompute, apart from single convolutions."""
    for child in module.children():
        if not isinstance(child, hf.transformers().GradientCheckpointingLayer):
            yield from _repeated_layers(child)
        elif any(isinstance(each, nn.Linear) for each in child.modules()):
            yield child


def _with_fixed_statistics(norm: Any, values: Tensor) -> Tensor:
    """A batch norm with its stored statistics. Those of the batch would make a clip's result depend on the others."""
    scale = norm.weight * (norm.running_var.float() + norm.eps).rsqrt()
    shift = norm.bias - norm.running_mean * scale
    shape = [-1] + [1] * (values.ndim - 2)
    return torch.addcmul(shift.view(shape), values, scale.view(shape)).to(values.dtype)
