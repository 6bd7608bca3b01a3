"""Language models whose prompt holds the encoded audio: Qwen3-ASR, Fun-ASR-Nano, Voxtral and the like."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from asr_train.core.batch import FILLER, Batch
from asr_train.core.utterance import Utterance
from asr_train.models import hub
from asr_train.models.families.general.clips import Clip
from asr_train.models.families.general.prompted import IGNORED, Answering, Prompted
from asr_train.models.heads.language_model import LanguageModel
from asr_train.models.outputs import Encoded
from asr_train.search.generation import Generation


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

    def clip_of(self, samples: np.ndarray, utterance: Utterance) -> Clip:
        inputs = self._asked(samples, utterance)
        audio = {name: value for name, value in inputs.items() if name not in ("input_ids", "attention_mask")}
        return Clip(len(samples), audio, inputs["input_ids"][0].tolist())

    def stock_inputs(self, clip: Clip, tokens: Sequence[int]) -> tuple[dict[str, Tensor], Tensor]:
        answer = [*tokens, self.head.end] if tokens else []
        labels = [*[IGNORED] * len(clip.prompt), *answer]
        return {"input_ids": torch.tensor([[*clip.prompt, *answer]])}, torch.tensor([labels])

    def _build(self, part: hub.Part) -> None:
        self.head = PromptedLanguageModel(self.network, end=-1)
        super()._build(part)
        if not self.prompter.has_request:
            raise ValueError("its processor does not say how to ask for a transcript")
        longest = self.clip_of(np.zeros(self.longest_clip, np.float32), FILLER.utterance)
        self.most_frames = self._frames(longest)
        audio = part.config.audio_token_id
        if set(longest.prompt[longest.prompt.index(audio) :][: self.most_frames]) != {audio}:
            raise ValueError("its prompt has text in the middle of the audio")

    def _states(self, inputs: dict[str, Tensor], clips: Sequence[Clip]) -> tuple[Tensor, Tensor]:
        states = self.network.get_audio_features(**inputs).pooler_output
        frames = list(map(self._frames, clips))
        is_padded = states.ndim == 3
        return states if is_padded else pad_sequence(states.split(frames), batch_first=True), torch.tensor(frames)

    def _frames(self, clip: Clip) -> int:
        return clip.prompt.count(self.network.config.audio_token_id)
