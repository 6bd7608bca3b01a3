"""A speech encoder, a projector that shortens its output, and a causal language model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asr_train.core.batch import Batch, Row, length_mask
from asr_train.core.errors import UserError
from asr_train.core.prefixes import has_prefix
from asr_train.core.schema import Count
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models import hub
from asr_train.models.contract import Generation, Origin, Predictions, SpeechEncoder, Term, token_sums
from asr_train.models.experts import imbalance
from asr_train.models.folder import ModelCard, build_model, read_card, write_description
from asr_train.models.loading import open_model
from asr_train.models.pretrained import Pretrained, PretrainedConfig, cache_argument
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer
from asr_train.text.tokenizers import Tokenizer

MOST_TOKENS_A_SECOND = 25  # in generation, so that a model that loops is cut short
PROMPT_ROOM = 128  # positions that are reserved for the prompt when a clip's fit is judged


@dataclass(frozen=True)
class SpeechLlmConfig(PretrainedConfig):
    family: str = "speech_llm"
    pretrained: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    encoder: str = "openai/whisper-tiny"
    freeze_encoder: bool = True
    freeze_llm: bool = True
    stack: Count = 5
    projector_width: Count = 1024
    prompt: str = "Transcript:"
    template: str = "{audio}{prompt}"

    def __post_init__(self) -> None:
        if self.template.count("{audio}") != 1 or self.template.count("{prompt}") != 1:
            raise UserError("model.template must hold {audio} and {prompt}, once each.")
        if self.lora.rank and not self.freeze_llm:
            raise UserError("model.lora adapts a frozen language model, but model.freeze_llm is false. Keep one.")


class Projector(nn.Module):
    def __init__(self, stack: int, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.stack = stack
        self.expand, self.output = nn.Linear(stack * inputs, hidden), nn.Linear(hidden, outputs)

    def forward(self, states: Tensor) -> Tensor:
        """[rows, frames, inputs] -> [rows, frames / stack, outputs]"""
        stacked = F.pad(states, (0, 0, 0, -states.shape[1] % self.stack)).unflatten(1, (-1, self.stack)).flatten(2)
        return self.output(F.gelu(self.expand(stacked)))


class SpeechLlm(Pretrained):
    config_class = SpeechLlmConfig
    config: SpeechLlmConfig
    tokenizer: PretrainedTokenizer

    def __init__(self, config: SpeechLlmConfig, tokenizer: Tokenizer, origin: Origin) -> None:
        super().__init__(config, tokenizer, origin)
        self.encoder: Any = self._open_encoder(origin)
        part = hub.Part("llm", config.pretrained, origin)
        part.set_dropout(config.dropout)
        if part.config.is_encoder_decoder or self.tokenizer.inner.eos_token_id is None:
            raise UserError(f"model.pretrained: {part.source} is not a causal language model. Choose one that is.")
        llm = part.network("AutoModelForCausalLM")
        width = llm.get_input_embeddings().embedding_dim
        self.projector = Projector(config.stack, self.encoder.width, config.projector_width, width)
        self.llm: Any = llm.requires_grad_(not config.freeze_llm)
        self._adopt("llm", part)
        self._add_lora(self.llm, self._llm_blocks())
        self.end, self.most_positions = self.tokenizer.inner.eos_token_id, part.config.max_position_embeddings
        self.router_weight = getattr(part.config, "router_aux_loss_coef", 0.0)
        self.longest_clip = min(self.encoder.longest_clip, 30 * SAMPLE_RATE)

    def _open_encoder(self, origin: Origin) -> Any:
        name = origin.sources.get("encoder", self.config.encoder)
        dropout = {} if self.config.dropout is None else {"dropout": self.config.dropout}
        if origin.settings:
            encoder = build_model(origin.settings / "encoder", read_card(origin.settings / "encoder"))
        else:
            encoder, _ = open_model(name, changes=dropout)
        if not isinstance(encoder, SpeechEncoder):
            raise UserError(f"model.encoder: {name} has no encoder to use. Name a Whisper, wav2vec2 or Conformer.")
        encoder.keep_encoder_only()
        if self.config.freeze_encoder:
            encoder.requires_grad_(False)
        self.sources["encoder"] = hub.as_source(name)
        self.pretrained |= {f"encoder.{weight}" for weight in encoder.weights()}
        return encoder.train()

    @classmethod
    def own_tokenizer(cls, config: SpeechLlmConfig) -> Tokenizer:
        hub.read_config(config.pretrained)
        with hub.loading(config.pretrained):
            return PretrainedTokenizer(config.pretrained)

    def save_settings(self, folder: Path) -> None:
        super().save_settings(folder)
        write_description(folder / "encoder", self.encoder, ModelCard(asdict(self.encoder.config)))

    def default_excludes(self) -> list[str]:
        frozen = ["encoder"] * self.config.freeze_encoder + ["llm"] * self.config.freeze_llm
        return [name for name in self._frozen_pretrained() if has_prefix(name, frozen)]

    def blocks(self) -> list[nn.Module]:
        return [*self.encoder.blocks(), *self._llm_blocks()]

    @property
    def skips_parameters(self) -> bool:
        return bool(self.encoder.skips_parameters or self.router_weight)

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        positions = self._audio_positions(samples) + PROMPT_ROOM + tokens
        return np.asarray((samples <= self.encoder.longest_clip) & (positions < self.most_positions))

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        counts = {"answer": batch.token_lengths + 1}
        if self.router_weight:
            around = torch.tensor([sum(map(len, self._around_audio(row))) for row in batch.rows])
            counts["router"] = around + self._audio_positions(batch.lengths) + batch.token_lengths
        return counts

    def losses(self, batch: Batch) -> dict[str, Term]:
        answers = [[*row.tokens, self.end] for row in batch.rows]
        embedded, mask = self._inputs(batch, [answer[:-1] for answer in answers], range(len(answers)))
        routing = {"output_router_logits": True} if self.router_weight else {}
        output = self._run(embedded, mask, max(map(len, answers)), use_cache=False, **routing)
        predictions = Predictions(output.logits, batch.token_lengths + 1)
        terms = {"answer": Term(token_sums(output.logits, answers, batch), 1.0, predictions)}
        if self.router_weight:
            chosen = self.llm.config.num_experts_per_tok
            layers = [imbalance(logits.view(*mask.shape, -1), mask, chosen) for logits in output.router_logits]
            terms["router"] = Term(torch.stack(layers).mean(0), self.router_weight)
        return terms

    def token_logits(self, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        embedded, mask = self._inputs(batch, [target[:-1] for target in targets], owners)
        return self._run(embedded, mask, max(map(len, targets)), use_cache=False).logits

    def start_generation(self, batch: Batch) -> Generation:
        embedded, mask = self._inputs(batch, [[]] * len(batch.rows), range(len(batch.rows)))
        stored = hub.transformers().DynamicCache(config=self.llm.config)
        cache = cache_argument(self.llm, stored)
        room = (self.most_positions - mask.sum(1)).tolist()
        wanted = [8 + MOST_TOKENS_A_SECOND * row.samples // SAMPLE_RATE for row in batch.rows]

        def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
            nonlocal mask
            if parents is not None:
                stored.reorder_cache(parents)
                mask = mask[parents]
            mask = F.pad(mask, (0, 1), value=True)
            embedded = self.llm.get_input_embeddings()(tokens[:, None])
            return self._run(embedded, mask, 1, **cache).logits[:, -1].float()

        first = self._run(embedded, mask, 1, **cache).logits[:, -1].float()
        return Generation(first, advance, self.end, list(map(min, room, wanted)))

    start_sampling = start_generation

    def _inputs(self, batch: Batch, answers: list[list[int]], owners: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Embeddings [rows, positions, width] and their mask, padded on both sides so that all answers start alike."""
        states = self.encoder.encode(batch)
        real = length_mask(batch.on_device(self.encoder.output_frames(batch.lengths)), states.shape[1])
        audio = batch.repeated(self.projector(states * real[..., None]), owners)
        places, longest_answer = [], max(map(len, answers))
        counts = self._audio_positions(batch.lengths).tolist()
        for owner, answer in zip(owners, answers, strict=True):
            row, count = batch.rows[owner], counts[owner]
            before, after = self._around_audio(row)
            # 0 and above are tokens, -1 is padding, and below that are the audio's positions.
            places.append(
                [*before, *range(-2, -2 - count, -1), *after, *answer, *[-1] * (longest_answer - len(answer))]
            )
            if len(places[-1]) - longest_answer + len(answer) > self.most_positions:
                raise UserError(f"The prompt of {row.utterance.id} is too long for the language model. Shorten it.")
        codes = batch.padded([row[::-1] for row in places], -1).flip(1)
        text = self.llm.get_input_embeddings()(codes.clamp_min(0))
        heard = audio.gather(1, (-2 - codes).clamp_min(0)[..., None].expand(-1, -1, audio.shape[2]))
        return torch.where((codes < -1)[..., None], heard.to(text.dtype), text), codes != -1

    def _run(self, embedded: Tensor, mask: Tensor, last: int, **options: Any) -> Any:
        positions = (mask.cumsum(1) - 1).clamp(0, self.most_positions - 1)[:, -embedded.shape[1] :]
        return self.llm(
            inputs_embeds=embedded, attention_mask=mask.long(), position_ids=positions, logits_to_keep=last, **options
        )

    def _around_audio(self, row: Row) -> tuple[list[int], list[int]]:
        """The template may hold special tokens. A prompt, which may come from a manifest, is only ever text."""
        prompt = self.tokenizer.plain(row.utterance.prompt or self.config.prompt)

        def tokens(template: str) -> list[int]:
            first, *rest = (
                self.tokenizer.inner.encode(each, add_special_tokens=False) for each in template.split("{prompt}")
            )
            return [*first, *prompt, *rest[0]] if rest else list(first)

        before, after = self.config.template.split("{audio}")
        return tokens(before), tokens(after)

    def _audio_positions(self, samples: Any) -> Any:
        return -(-self.encoder.output_frames(samples) // self.config.stack)

    def _llm_blocks(self) -> list[nn.Module]:
        return [module for module in self.llm.modules() if type(module).__name__ in self.llm._no_split_modules]
