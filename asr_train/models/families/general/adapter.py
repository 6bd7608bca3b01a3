"""What the adapters of all kinds share: loading, freezing, and encoding without a trace of the batch."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from asr_train.core import private_apis
from asr_train.core.batch import FILLER, Batch, Row
from asr_train.core.errors import UserError
from asr_train.core.prefixes import matching, plain_name
from asr_train.core.utterance import SAMPLE_RATE, Utterance
from asr_train.models import hub
from asr_train.models.contract import PLAIN_REQUEST, Origin, Request, StockExport
from asr_train.models.families.general import vocabulary
from asr_train.models.families.general.clips import SHORTEST, Augmenter, Clip, joined
from asr_train.models.families.general.config import GeneralConfig
from asr_train.models.families.pretrained import Pretrained
from asr_train.models.outputs import Encoded
from asr_train.models.vocabulary import carried_rows
from asr_train.text.recogniser_tokenizer import RecogniserTokenizer
from asr_train.text.tokenizers import Tokenizer


class Adapter(Pretrained):
    config_class = GeneralConfig
    config: GeneralConfig
    auto_classes: ClassVar[tuple[str, ...]]  # of transformers, which load models of this kind
    is_prompted: ClassVar[bool] = False

    def __init__(self, config: GeneralConfig, tokenizer: Tokenizer, origin: Origin, part: hub.Part) -> None:
        super().__init__(config, tokenizer, origin)
        part.set_dropout(config.dropout)
        part.turn_off_masks()
        self.auto_class = self.auto_class_for(part.config)
        self.is_stored = origin.folder is not None
        self.processor = part.read("AutoProcessor" if self.is_prompted else "AutoFeatureExtractor")
        self.extractor = getattr(self.processor, "feature_extractor", self.processor)
        if self.extractor.sampling_rate != SAMPLE_RATE:
            raise ValueError(f"it takes audio at {self.extractor.sampling_rate} Hz, and not at {SAMPLE_RATE}")
        self.vocabulary_axes = vocabulary.axes(self.auto_class, part.config)
        self.vocabulary_weights = tuple(f"network.{name}" for name in self.vocabulary_axes)
        self.network: Any = self._load(part)
        part.config = self.network.config
        if part.place.file("generation_config.json"):
            self.network.generation_config = part.read("GenerationConfig")
        if part.has_weights:
            new_rows = self._take_vocabulary(part)
            self.config = replace(self.config, new_rows=new_rows)
        generation = [self.network.generation_config] if self.network.can_generate() else []
        self._adopt("network", part, self.processor, *generation)
        self.pretrained -= set(self.vocabulary_weights) if config.new_head else set()
        for module in self.network.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.forward = partial(_with_fixed_statistics, module)  # type: ignore[method-assign]
        self.layers = list(_repeated_layers(self.network))
        self._choose_what_is_trained()
        self._build(part)
        short, long = (
            self.clip_of(np.zeros(size, np.float32), FILLER.utterance) for size in (SHORTEST, 3 * SAMPLE_RATE)
        )
        bins = getattr(self.extractor, "num_mel_bins", None) or self.extractor.feature_size
        self.augmenter = Augmenter(config.specaugment, short, long, bins)

    @classmethod
    def auto_class_for(cls, hub_config: Any) -> str:
        """Empty if the model is of another kind."""
        known = {name: auto for name in cls.auto_classes if (auto := getattr(hub.transformers(), name, None))}
        return next((name for name, auto in known.items() if private_apis.auto_class_accepts(auto, hub_config)), "")

    @classmethod
    def tokenizer_of(cls, part: hub.Part, config: GeneralConfig) -> Tokenizer:
        with hub.loading(part.place):
            return RecogniserTokenizer(part.place.name, **part.place.options)

    @abstractmethod
    def _build(self, part: hub.Part) -> None:
        """Makes the head, and whatever `clip_of` needs."""

    @property
    @abstractmethod
    def speech_encoder(self) -> nn.Module: ...

    @abstractmethod
    def _states(self, inputs: dict[str, Tensor], clips: Sequence[Clip]) -> tuple[Tensor, Tensor]:
        """Runs the encoder on the clips' joined inputs. Returns [rows, frames, width], and [rows] on the host."""

    @abstractmethod
    def stock_inputs(self, clip: Clip, tokens: Sequence[int]) -> tuple[dict[str, Tensor], Tensor]:
        """What the network's own forward pass takes for this transcript besides the audio, and its labels."""

    @abstractmethod
    def _save_processor(self, folder: Path) -> None: ...

    def clip_of(self, samples: np.ndarray, utterance: Utterance) -> Clip:
        found = self.extractor(samples, return_attention_mask=True, **PLAIN_REQUEST.options)
        return Clip(len(samples), {name: value for name, value in found.items() if isinstance(value, Tensor)}, [])

    def clips_of(self, batch: Batch) -> list[Clip]:
        return list(map(self._clip_for, batch.rows, batch.waveforms.cpu()))

    def encode(self, batch: Batch) -> Encoded:
        clips = self.clips_of(batch)
        if not self.config.clip_by_clip:
            return self.encode_together(clips, batch)
        alone = [self.encode_together([clip], batch) for clip in clips]
        states = pad_sequence([each.states[0, : int(each.lengths)] for each in alone], batch_first=True)
        for _ in range(len(clips), batch.most_rows * self.training):  # sharded ranks must call each block equally often
            idle = self.encode_together([self._clip_for(FILLER, torch.zeros(SHORTEST))], batch)
            states = states + 0 * idle.states.sum(dtype=torch.float32).to(states.dtype).sign()
        return Encoded(states, torch.cat([each.lengths for each in alone]), prompts=clips)

    def encode_together(self, clips: Sequence[Clip], batch: Batch) -> Encoded:
        inputs = {name: batch.on_device(joined([clip.audio[name] for clip in clips])) for name in clips[0].audio}
        return Encoded(*self._states(inputs, clips), prompts=clips)

    def freeze_unused(self) -> None:
        """Every engine would wait for their gradients."""
        weights = self.weights()
        for name in matching(weights, self.config.unused_weights, "model.unused_weights"):
            weights[name].requires_grad_(False)

    def blocks(self) -> list[nn.Module]:
        return self.layers

    def repeated_blocks(self) -> list[nn.Module]:
        if self.config.clip_by_clip:
            return self.layers
        return []

    def cost(self, samples: np.ndarray) -> np.ndarray:
        if self.augmenter.is_padded:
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
    def takes_language(self) -> bool:
        return False

    @property
    def tracing_obstacle(self) -> str:
        return "its features are computed by transformers, outside any graph"

    def transformers_export(self) -> StockExport:
        def predict(batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
            (clip,) = self.clips_of(batch)
            inputs, _ = self.stock_inputs(clip, ())
            not_from_the_processor = {name: each for name, each in inputs.items() if name.startswith("decoder_")}
            return not_from_the_processor, self.network(**clip.audio | inputs).logits.log_softmax(-1)

        return StockExport(
            self.network,
            self.auto_class,
            self.sources["network"],
            self._save_processor,
            predict,
            new_vocabulary=self.config.new_rows or bool(self.config.adapter),
            revision=self.revisions.get("network"),
            obstacle=self._export_obstacle(),
            request=self._request(),
            adapter_obstacle="peft cannot load this architecture" if self.confuses_peft else None,
        )

    def _request(self) -> Request:
        return PLAIN_REQUEST

    def _export_obstacle(self) -> str | None:
        return None

    @property
    def _has_a_new_output(self) -> bool:
        """A decoder's embeddings are no mere output layer, and would forget too much at a higher rate."""
        return not self.is_prompted and self.config.new_rows

    def _load(self, part: hub.Part) -> Any:
        if self.config.adapter:
            raise UserError(f"model.adapter names one of MMS's adapters, and {part.source} has none. Remove it.")
        return part.network(self.auto_class)

    def _take_vocabulary(self, part: hub.Part) -> bool:
        """Gives the source's network the rows that the run's tokenizer needs. Returns whether it lacked any."""
        own = self.tokenizer_of(part, self.config)
        more = len(self.tokenizer) - len(own)
        if more:
            vocabulary.carry(self.network, self.vocabulary_axes, partial(carried_rows, old=own, new=self.tokenizer))
            vocabulary.set_size(part.config, vocabulary.size_of(part.config) + more)
        return more > 0

    def _choose_what_is_trained(self) -> None:
        config = self.config
        in_encoder = set(self.speech_encoder.modules())
        adapted = [layer for layer in self.layers if not (config.freeze_encoder and layer in in_encoder)]
        if config.lora.rank and not adapted:
            raise UserError("With model.freeze_encoder, this model has no block left for LoRA. Remove one of the two.")
        # peft looks for the token embeddings of a model with tied weights, and Granite has none.
        self.confuses_peft = not self.is_prompted and getattr(self.network.config, "tie_word_embeddings", False)
        if self.confuses_peft:
            self.network.config.tie_word_embeddings = False
        self._add_lora(self.network, adapted)
        if self.confuses_peft:
            self.network.config.tie_word_embeddings = True
        if config.freeze_encoder:
            for name, weight in self.speech_encoder.named_parameters():
                weight.requires_grad_(".adapter_layer." in name)  # MMS's adapters are meant to be trained alone
        if config.freeze_feature_extractor and hasattr(self.network, "freeze_feature_encoder"):
            self.network.freeze_feature_encoder()
        for name, weight in self.network.named_parameters(remove_duplicate=False):
            is_needed = self.config.new_rows or not (config.lora.rank or self.is_prompted)
            if is_needed and plain_name(name) in self.vocabulary_axes:
                weight.requires_grad_(True)
        self.freeze_unused()

    def _clip_for(self, row: Row, waveform: Tensor) -> Clip:
        samples = F.pad(waveform[: row.samples], (0, max(SHORTEST - row.samples, 0)))
        with torch.no_grad(), torch.autocast("cpu", enabled=False), np.errstate(all="ignore"), hub.quietly():
            clip = self.clip_of(samples.numpy(), row.utterance)
            clip.audio[clip.main_input].nan_to_num_(0, 0, 0)  # some extractors divide silence by its deviation
            if self.training:
                return self.augmenter(clip, row.seed)
            return clip


def _repeated_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Those that transformers itself would recompute, apart from single convolutions."""
    for child in module.children():
        if not isinstance(child, hub.transformers().GradientCheckpointingLayer):
            yield from _repeated_layers(child)
        elif any(isinstance(each, nn.Linear) for each in child.modules()):
            yield child


def _with_fixed_statistics(norm: Any, values: Tensor) -> Tensor:
    """Those of the batch would make a clip's result depend on the others."""
    scale = norm.weight * (norm.running_var.float() + norm.eps).rsqrt()
    shift = norm.bias - norm.running_mean * scale
    shape = (-1, *[1] * (values.ndim - 2))
    return torch.addcmul(shift.view(shape), values, scale.view(shape)).to(values.dtype)
