"""The settings of `model=speech_llm`."""

from dataclasses import dataclass

from asr_train.core.errors import UserError
from asr_train.core.schema import Repeats, Width
from asr_train.models.config import PretrainedConfig


@dataclass(frozen=True)
class SpeechLlmConfig(PretrainedConfig):
    family: str = "speech_llm"
    pretrained: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    encoder: str = "openai/whisper-tiny"
    freeze_encoder: bool = True
    freeze_llm: bool = True
    stack: Repeats = 5
    projector_width: Width = 1024
    prompt: str = "Transcript:"
    template: str = "{audio}{prompt}"

    source_keys = ("pretrained", "revision", "encoder")

    def __post_init__(self) -> None:
        if self.template.count("{audio}") != 1 or self.template.count("{prompt}") != 1:
            raise UserError("model.template must hold {audio} and {prompt}, once each.")
        if self.lora.rank and not self.freeze_llm:
            raise UserError("model.lora adapts a frozen language model, but model.freeze_llm is false. Keep one.")
