"""Language models whose prompt holds the encoded audio: Qwen3-ASR, Fun-ASR-Nano, Voxtral and the like."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from asr_train.core.batch import Batch
from asr_train.core.utterance import Utterance
from asr_train.models import hub
from asr_train.models.families.general.features import ClipFeaturiser, ClipInputs
from asr_train.models.families.general.prompted import IGNORED, Answering, Prompted, PromptingFeaturiser
from asr_train.models.heads.language_model import LanguageModel
from asr_train.models.outputs import Encoded
from asr_train.search.generation import Generation


class AudioLlmFeaturiser(PromptingFeaturiser):
    def _inputs(self, samples: np.ndarray, utterance: Utterance) -> ClipInputs:
        inputs = self._processed(samples, utterance)
        audio = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
        return ClipInputs(len(samples), audio, inputs["input_ids"][0].tolist())


class PromptedLanguageModel(Answering, LanguageModel):
    def around_audio(self, encoded: Encoded, batch: Batch, row: int) -> tuple[list[int], list[int]]:
        prompt = encoded.prompts[row].prompt
        start = prompt.index(self.llm.config.audio_token_id)
        return prompt[:start], prompt[start + int(encoded.lengths[row]) :]

    def start_sampling(self, encoded: Encoded, batch: Batch) -> Generation:
        return LanguageModel.start_generation(self, encoded, batch)


class PretrainedAudioLlm(Prompted):
    auto_classes = ("AutoModelForSpeechSeq2Seq", "AutoModelForMultimodalLM", "AutoModelForSeq2SeqLM")

    @classmethod
    def auto_class_for(cls, hub_config: Any) -> str:
        if hasattr(hub_config, "audio_token_id"):
            return super().auto_class_for(hub_config)
        return ""

    @property
    def speech_encoder(self) -> nn.Module:
        return self.network.get_encoder(modality="audio")

    def output_frames(self, samples: Any) -> Any:
        return 0 * samples + self.most_frames  # an upper bound is all that the plan needs

    def stock_inputs(self, clip: ClipInputs, tokens: Sequence[int]) -> tuple[dict[str, Tensor], Tensor]:
        answer = list(tokens)
        if answer:
            answer.append(self.head.end)
        labels = [IGNORED] * len(clip.prompt) + answer
        return {"input_ids": torch.tensor([[*clip.prompt, *answer]])}, torch.tensor([labels])

    def _create_featuriser(self, part: hub.Part) -> ClipFeaturiser:
        prompter = self._create_prompter(part)
        if not prompter.has_request:
            raise ValueError("its processor does not say how to ask for a transcript")
        return AudioLlmFeaturiser(prompter, self.tokenizer)

    def _build(self, part: hub.Part) -> None:
        self.head = PromptedLanguageModel(self.network, end=-1)
        self._set_ends()
        longest = self.clip_featuriser.of_silence(self.longest_clip)
        self.most_frames = self._frames(longest)
        audio = part.config.audio_token_id
        if set(longest.prompt[longest.prompt.index(audio) :][: self.most_frames]) != {audio}:
            raise ValueError("its prompt has text in the middle of the audio")

    def _states(self, inputs: dict[str, Tensor], clips: Sequence[ClipInputs]) -> tuple[Tensor, Tensor]:
        states = self.network.get_audio_features(**inputs).pooler_output
        frames = list(map(self._frames, clips))
        if states.ndim == 2:  # the clips' frames follow one another
            states = pad_sequence(states.split(frames), batch_first=True)
        return states, torch.tensor(frames)

    def _frames(self, clip: ClipInputs) -> int:
        return clip.prompt.count(self.network.config.audio_token_id)
