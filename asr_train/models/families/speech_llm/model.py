"""The speech LLM: a speech encoder, a projector that shortens its output, and a causal language model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.core import private_apis
from asr_train.core.batch import Batch, Row
from asr_train.core.errors import UserError
from asr_train.core.prefixes import has_prefix
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models import hub, locating
from asr_train.models.contract import Family, Origin
from asr_train.models.families import model_config
from asr_train.models.families.pretrained import Pretrained
from asr_train.models.families.speech_llm.config import SpeechLlmConfig
from asr_train.models.frozen_outputs import FrozenOutputs
from asr_train.models.heads.base import Head
from asr_train.models.heads.language_model import LanguageModel
from asr_train.models.layers import imbalance
from asr_train.models.outputs import Encoded, Term
from asr_train.models.store.folder import build_model, write_description
from asr_train.models.store.loading import open_model
from asr_train.models.store.metadata import ModelMetadata, read_metadata
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer
from asr_train.text.tokenizers import Tokenizer


class Projector(nn.Module):
    def __init__(self, stack: int, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.stack = stack
        self.expand = nn.Linear(stack * inputs, hidden)
        self.output = nn.Linear(hidden, outputs)

    def forward(self, states: Tensor) -> Tensor:
        """[rows, frames, inputs] -> [rows, frames / stack, outputs]"""
        stacked = F.pad(states, (0, 0, 0, -states.shape[1] % self.stack)).unflatten(1, (-1, self.stack)).flatten(2)
        return self.output(F.gelu(self.expand(stacked)))


class LanguageModelHead(LanguageModel):
    """The head, whose prompt comes from a template. It may have experts to balance."""

    def __init__(self, llm: Any, tokenizer: PretrainedTokenizer, prompt: str, template: str) -> None:
        super().__init__(llm, tokenizer.inner.eos_token_id)
        self.tokenizer = tokenizer
        self.prompt = prompt
        self.template = template
        self.router_weight = getattr(self.sizes, "router_aux_loss_coef", 0.0)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        counts = super().counts(batch)
        if self.router_weight:
            around = torch.tensor([sum(map(len, self._around_audio(row))) for row in batch.rows])
            counts["router"] = around + batch.token_lengths
        return counts

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        if not self.router_weight:
            return super().losses(encoded, batch)
        answer, output, mask = self._answered(encoded, batch, output_router_logits=True)
        chosen = self.sizes.num_experts_per_tok
        layers = [imbalance(logits.view(*mask.shape, -1), mask, chosen) for logits in output.router_logits]
        return {"answer": answer, "router": Term(torch.stack(layers).mean(0), self.router_weight)}

    def around_audio(self, encoded: Encoded, batch: Batch, row: int) -> tuple[list[int], list[int]]:
        return self._around_audio(batch.rows[row])

    def _around_audio(self, row: Row) -> tuple[list[int], list[int]]:
        """The tokens before the audio and after it.

        The template may hold special tokens. A prompt, which may come from a manifest, is only ever text.
        """
        prompt = self.tokenizer.plain(row.utterance.prompt or self.prompt)

        def with_specials(text: str) -> list[int]:
            return list(self.tokenizer.inner.encode(text, add_special_tokens=False))

        def tokens(template: str) -> list[int]:
            start, placeholder, end = template.partition("{prompt}")
            if placeholder:
                return with_specials(start) + prompt + with_specials(end)
            return with_specials(start)

        before, after = self.template.split("{audio}")
        return tokens(before), tokens(after)


class SpeechLlm(Pretrained):
    config: SpeechLlmConfig
    tokenizer: PretrainedTokenizer

    def __init__(self, config: SpeechLlmConfig, tokenizer: Tokenizer, origin: Origin) -> None:
        super().__init__(config, tokenizer, origin)
        self.encoder: Any = self._open_encoder(origin)
        part = hub.Part("llm", config.pretrained, origin, config.revision)
        part.set_dropout(config.dropout)
        if part.config.is_encoder_decoder or self.tokenizer.inner.eos_token_id is None:
            raise UserError(f"model.pretrained: {part.source} is not a causal language model. Choose one that is.")
        llm = part.network("AutoModelForCausalLM")
        width = llm.get_input_embeddings().embedding_dim
        self.projector = Projector(config.stack, self.encoder.width, config.projector_width, width)
        self.llm: Any = llm.requires_grad_(False)
        for used in (llm.get_decoder(), llm.get_output_embeddings()):  # and not, for instance, a vision tower
            used.requires_grad_(not config.freeze_llm)
        self._adopt("llm", part)
        kinds = private_apis.block_class_names(llm)  # found now, since FSDP2 renames the classes
        self.llm_blocks = [module for module in llm.get_decoder().modules() if type(module).__name__ in kinds]
        self._add_lora(self.llm, self.llm_blocks)
        self.head = LanguageModelHead(self.llm, self.tokenizer, config.prompt, config.template)
        self.longest_clip = min(self.encoder.longest_clip, 30 * SAMPLE_RATE)

    def _open_encoder(self, origin: Origin) -> Any:
        name = origin.sources.get("encoder", self.config.encoder)
        commit = origin.revisions.get("encoder")
        if origin.settings:
            whole = build_model(origin.settings / "encoder", read_metadata(origin.settings / "encoder"))
        else:
            source = locating.locate(name, recorded=commit)
            name = source.name
            commit = source.commit
            whole, _ = open_model(source.pinned, changes=self._encoder_settings(origin))
        encoder = whole.as_speech_encoder()
        if encoder is None:
            raise UserError(f"model.encoder: {name} has no encoder to use. Name a Whisper, wav2vec2 or Conformer.")
        if self.config.freeze_encoder:
            encoder.requires_grad_(False)
        self.sources["encoder"] = name
        if commit:
            self.revisions["encoder"] = commit
        self.pretrained |= {f"encoder.{weight}" for weight in encoder.weights()}
        return encoder.train()

    def _encoder_settings(self, origin: Origin) -> dict[str, Any]:
        """The settings that replace the encoder's own. A stored model keeps all that it was made with."""
        if not origin.folder:
            if self.config.dropout is None:
                return {}
            return {"dropout": self.config.dropout}
        stored = read_metadata(origin.folder / "encoder").model
        return {key: value for key, value in stored.items() if key not in model_config(stored).source_keys}

    def save_settings(self, folder: Path) -> None:
        super().save_settings(folder)
        metadata = ModelMetadata(asdict(self.encoder.config), state=self.encoder.stored_state())
        write_description(folder / "encoder", self.encoder, metadata)

    def default_excludes(self) -> list[str]:
        frozen = []
        if self.config.freeze_encoder:
            frozen.append("encoder")
        if self.config.freeze_llm:
            frozen.append("llm")
        return [name for name in self._frozen_pretrained() if has_prefix(name, frozen)]

    def keep_frozen_outputs(self, outputs: FrozenOutputs) -> None:
        self.encoder.keep_frozen_outputs(outputs)

    def blocks(self) -> list[nn.Module]:
        return [*self.encoder.blocks(), *self.llm_blocks]

    @property
    def skips_parameters(self) -> bool:
        return bool(self.encoder.skips_parameters or self.head.router_weight)

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return (samples <= self.encoder.longest_clip) & super().fits(samples, tokens, repeats)

    def named_heads(self) -> dict[str, Head]:
        return {"decoder": self.head}

    def encode_batch(self, batch: Batch, for_search: bool = False) -> Encoded:
        encoder_out = self.encoder.encode_batch(batch)
        states = encoder_out.states * encoder_out.mask(batch)[..., None]
        return Encoded(self.projector(states), self.output_frames(batch.lengths))

    def output_frames(self, samples: Any) -> Any:
        return -(-self.encoder.output_frames(samples) // self.config.stack)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        counts = super().counts(batch)
        if "router" in counts:  # the head counts positions of text, and the audio's are routed too
            counts["router"] = counts["router"] + self.output_frames(batch.lengths)
        return counts


class SpeechLlmFamily(Family):
    config_class = SpeechLlmConfig

    def create(self, config: SpeechLlmConfig, tokenizer: Tokenizer, origin: Origin) -> SpeechLlm:
        return SpeechLlm(config, tokenizer, origin)

    def own_tokenizer(self, config: SpeechLlmConfig) -> Tokenizer:
        return hub.Part("llm", config.pretrained, Origin(), config.revision).tokenizer(leading_space=True)


FAMILY = SpeechLlmFamily()
