"""Models whose decoder attends to an encoder: Moonshine, Canary and the like."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.core.errors import UserError
from asr_train.core.utterance import Utterance
from asr_train.models import hf, hub
from asr_train.models.families.general.features import ClipFeaturiser, ClipInputs, joined
from asr_train.models.families.general.prompted import IGNORED, Answering, Prompted, Prompter, PromptingFeaturiser
from asr_train.models.heads.autoregressive import token_limits
from asr_train.models.heads.output_layer import separate_output_layer, term_of_logits, token_term
from asr_train.models.outputs import Encoded, Term
from asr_train.search.generation import Generation
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer

_PROMPT_ROOM = 16  # positions that are reserved for the prompt when a clip's fit is judged
_POSITION_KEYS = ("max_position_embeddings", "max_target_positions", "max_text_positions")


class EncoderDecoderFeaturiser(PromptingFeaturiser):
    def __init__(self, prompter: Prompter, tokenizer: PretrainedTokenizer, start: int) -> None:
        """`start` is the whole prompt of a model whose processor gives none."""
        super().__init__(prompter, tokenizer)
        self.start = start

    def _inputs(self, samples: np.ndarray, utterance: Utterance) -> ClipInputs:
        inputs = self._processed(samples, utterance)
        audio = {name: value for name, value in inputs.items() if not name.startswith("decoder_")}
        prompt = [self.start]
        if "decoder_input_ids" in inputs:
            prompt = inputs["decoder_input_ids"][0].tolist()
        return ClipInputs(len(samples), audio, prompt)


class Decoder(Answering):
    """The decoder in a transformers model, as a head."""

    def __init__(self, network: Any) -> None:
        self.network = network
        sizes = network.config.get_text_config(decoder=True)
        self.most_positions = next(getattr(sizes, key) for key in _POSITION_KEYS if hasattr(sizes, key))
        self.output_layer = separate_output_layer(network, "decoder_input_ids")

    def fits(self, frames: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        return np.asarray(tokens + _PROMPT_ROOM < self.most_positions)

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return {"attention": batch.token_lengths + 1}

    def losses(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        targets = [[*row.tokens, self.end] for row in batch.rows]
        owners = range(len(targets))
        if self.output_layer is None:
            return {"attention": term_of_logits(self.token_logits(encoded, batch, targets, owners), targets, batch)}
        output = self.network.base_model(**self._forced(encoded, batch, targets, owners))
        states = output.last_hidden_state[:, len(encoded.prompts[0].prompt) - 1 :]
        return {"attention": token_term(self.output_layer, states, targets, batch)}

    def token_logits(self, encoded: Encoded, batch: Batch, targets: list[list[int]], owners: Sequence[int]) -> Tensor:
        logits = self.network(**self._forced(encoded, batch, targets, owners)).logits
        return logits[:, len(encoded.prompts[0].prompt) - 1 :]

    def start_sampling(self, encoded: Encoded, batch: Batch) -> Generation:
        library = hf.transformers()
        prompts = _prompts(encoded)
        memory = _memory(encoded, batch)
        owners = list(range(len(prompts)))  # each hypothesis's row
        limits = token_limits(batch, [self.most_positions - len(prompt) for prompt in prompts])
        own = hub.fixed_cache(self.network.config, len(prompts[0]) + max(limits))
        of_the_audio = library.DynamicCache()
        cache = hub.cache_argument(self.network, library.EncoderDecoderCache(own, of_the_audio))

        def logits_after(tokens: Tensor) -> Tensor:
            return self.network(**_arguments(tokens, *memory), **cache).logits[:, -1].float()

        def advance(tokens: Tensor, parents: Tensor | None) -> Tensor:
            if parents is not None:
                own.reorder_cache(parents)
                new_owners = [owners[parent] for parent in parents.tolist()]
                if new_owners != owners:  # a row's hypotheses all have the same audio
                    owners[:] = new_owners
                    of_the_audio.reorder_cache(parents)
                    memory[:] = [each[parents] for each in memory]
            return logits_after(tokens[:, None])

        return Generation(logits_after(batch.padded(prompts, self.end)), advance, self.end, limits)

    def _forced(
        self, encoded: Encoded, batch: Batch, targets: list[list[int]], owners: Sequence[int]
    ) -> dict[str, Any]:
        """The network's arguments for one pass over these targets."""
        prompts = _prompts(encoded)
        memory = [batch.repeated(each, owners) for each in _memory(encoded, batch)]
        inputs = [[*prompts[owner], *target[:-1]] for owner, target in zip(owners, targets, strict=True)]
        return _arguments(batch.padded(inputs, self.end), *memory) | {"use_cache": False}


def _arguments(tokens: Tensor, states: Tensor, mask: Tensor, input_mask: Tensor) -> dict[str, Any]:
    """Newer architectures take the mask of the states, and older ones work it out from that of the input."""
    encoder_out = hf.transformers().modeling_outputs.BaseModelOutput(last_hidden_state=states)
    encoder_out["attention_mask"] = mask
    return {"encoder_outputs": encoder_out, "attention_mask": input_mask, "decoder_input_ids": tokens}


def _memory(encoded: Encoded, batch: Batch) -> list[Tensor]:
    """What the decoder attends to: the states, their mask, and the mask of the encoder's input."""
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

    def stock_inputs(self, clip: ClipInputs, tokens: Sequence[int]) -> tuple[dict[str, Tensor], Tensor]:
        labels = [IGNORED] * (len(clip.prompt) - 1) + [*tokens, self.head.end]
        return {"decoder_input_ids": torch.tensor([[*clip.prompt, *tokens]])}, torch.tensor([labels])

    def _create_featuriser(self, part: hub.Part) -> ClipFeaturiser:
        start = self.network.generation_config.decoder_start_token_id
        return EncoderDecoderFeaturiser(self._create_prompter(part), self.tokenizer, start)

    def _build(self, part: hub.Part) -> None:
        self.head = Decoder(self.network)
        self._set_ends()

    def _states(self, inputs: dict[str, Tensor], clips: Sequence[ClipInputs]) -> tuple[Tensor, Tensor]:
        output = self.speech_encoder(inputs.pop(clips[0].main_input), **inputs)
        states = output.last_hidden_state
        mask = getattr(output, "attention_mask", None)
        if mask is None:  # padding then counts as speech, so the trial makes the model go clip by clip
            return states, torch.full((len(clips),), states.shape[1])
        return states, mask.sum(1).cpu()
