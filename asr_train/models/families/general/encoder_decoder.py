"""Models whose decoder attends to an encoder: Moonshine, Canary and the like."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.utterance import Utterance
from asr_train.models import hub
from asr_train.models.families.general.clips import Clip, joined
from asr_train.models.families.general.prompted import IGNORED, Answering, Prompted
from asr_train.models.heads.autoregressive import token_limits, token_sums
from asr_train.models.outputs import Encoded, Predictions, Term
from asr_train.search.generation import Generation

_PROMPT_ROOM = 16  # positions that are reserved for the prompt when a clip's fit is judged
_POSITION_KEYS = ("max_position_embeddings", "max_target_positions", "max_text_positions")


class Decoder(Answering):
    def __init__(self, network: Any) -> None:
        self.network = network
        sizes = network.config.get_text_config(decoder=True)
        self.most_positions = next(getattr(sizes, key) for key in _POSITION_KEYS if hasattr(sizes, key))

    def fits(self, frames: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.asarray(tokens + _PROMPT_ROOM < self.most_positions)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"attention": batch.token_lengths + 1}

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        targets = [[*row.tokens, self.end] for row in batch.rows]
        logits = self.token_logits(encoded, batch, targets, range(len(targets)))
        return {
            "attention": Term(token_sums(logits, targets, batch), 1.0, Predictions(logits, batch.token_lengths + 1))
        }

    def token_logits(self, encoded: Encoded, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        prompts = _prompts(encoded)
        heard = [batch.repeated(each, owners) for each in _heard(encoded, batch)]
        written = [[*prompts[owner], *target[:-1]] for owner, target in zip(owners, targets, strict=True)]
        return self._logits(batch.padded(written, self.end), *heard, use_cache=False)[:, len(prompts[0]) - 1 :]

    def start_sampling(self, encoded: Encoded, batch: Batch) -> Generation:
        library = hub.transformers()
        prompts = _prompts(encoded)
        heard = _heard(encoded, batch)
        stored = library.EncoderDecoderCache(library.DynamicCache(), library.DynamicCache())
        cache = hub.cache_argument(self.network, stored)

        def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
            if parents is not None:
                stored.reorder_cache(parents)
                heard[:] = [each[parents] for each in heard]
            return self._logits(tokens[:, None], *heard, **cache)[:, -1].float()

        first = self._logits(batch.padded(prompts, self.end), *heard, **cache)[:, -1].float()
        return Generation(
            first, advance, self.end, token_limits(batch, [self.most_positions - len(each) for each in prompts])
        )

    def _logits(self, tokens: Tensor, states: Tensor, mask: Tensor, input_mask: Tensor, **options: Any) -> Tensor:
        """Newer architectures take the mask of the states, and older ones work it out from that of the input."""
        heard = hub.transformers().modeling_outputs.BaseModelOutput(last_hidden_state=states)
        heard["attention_mask"] = mask
        return self.network(
            encoder_outputs=heard, attention_mask=input_mask, decoder_input_ids=tokens, **options
        ).logits


def _heard(encoded: Encoded, batch: Batch) -> list[Tensor]:
    input_mask = joined([clip.mask for clip in encoded.prompts])
    return [encoded.states, encoded.mask(batch).int(), batch.on_device(input_mask)]


def _prompts(encoded: Encoded) -> list[list[int]]:
    prompts = [clip.prompt for clip in encoded.prompts]
    if len(set(map(len, prompts))) > 1:
        raise UserError("This model's prompts differ in length from one language to another. Use one at a time.")
    return prompts


class PretrainedEncoderDecoder(Prompted):
    auto_classes = ("AutoModelForSpeechSeq2Seq",)

    @classmethod
    def auto_class_for(cls, hub_config: Any) -> str:
        if hub_config.is_encoder_decoder:
            return super().auto_class_for(hub_config)
        return ""

    @property
    def speech_encoder(self) -> nn.Module:
        return self.network.get_encoder()

    def output_frames(self, samples: Any) -> Any:
        return 0 * samples  # they take none of the decoder's positions

    def clip_of(self, samples: np.ndarray, utterance: Utterance) -> Clip:
        inputs = self._asked(samples, utterance)
        audio = {name: value for name, value in inputs.items() if not name.startswith("decoder_")}
        prompt = inputs.get("decoder_input_ids")
        start = [self.network.generation_config.decoder_start_token_id]
        return Clip(len(samples), audio, start if prompt is None else prompt[0].tolist())

    def stock_inputs(self, clip: Clip, tokens: Sequence[int]) -> tuple[dict[str, Tensor], Tensor]:
        labels = [*[IGNORED] * (len(clip.prompt) - 1), *tokens, self.head.end]
        return {"decoder_input_ids": torch.tensor([[*clip.prompt, *tokens]])}, torch.tensor([labels])

    def _build(self, part: hub.Part) -> None:
        self.head = Decoder(self.network)
        super()._build(part)

    def _states(self, inputs: dict[str, Tensor], clips: Sequence[Clip]) -> tuple[Tensor, Tensor]:
        """Without a mask in its output, padding counts as speech. The trial finds that, and then there is none."""
        output = self.speech_encoder(inputs.pop(clips[0].main_input), **inputs)
        states = output.last_hidden_state
        mask = getattr(output, "attention_mask", None)
        return states, torch.full((len(clips),), states.shape[1]) if mask is None else mask.sum(1).cpu()
