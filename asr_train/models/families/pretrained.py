"""What the pretrained families share: their state, LoRA, and the record of their weights' sources."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from asr_train.core.bitsandbytes import import_peft
from asr_train.core.errors import UserError, suggest
from asr_train.core.schema import build
from asr_train.models import hf, hub
from asr_train.models.composed import ComposedModel
from asr_train.models.config import PretrainedState
from asr_train.models.contract import Origin
from asr_train.models.language import LanguageState
from asr_train.text.tokenizers import Tokenizer


class Pretrained(ComposedModel):
    """A model with parts from transformers."""

    state_class: ClassVar[type[PretrainedState]] = PretrainedState

    def __init__(self, config: Any, tokenizer: Tokenizer, origin: Origin) -> None:
        super().__init__(config, tokenizer)
        self.language_state, rest = LanguageState.split_from(origin.state)
        self.state = build(self.state_class, rest, "state")
        self.settings: dict[str, list[Any]] = {}  # by part: objects with `save_pretrained`

    def stored_state(self) -> dict[str, Any]:
        return super().stored_state() | asdict(self.state)

    def save_settings(self, folder: Path) -> None:
        for part, settings in self.settings.items():
            with hf.quietly():
                for each in settings:
                    each.save_pretrained(folder / part)

    def default_excludes(self) -> list[str]:
        if self.config.lora.rank:
            return self._frozen_pretrained()
        return []

    def _frozen_pretrained(self) -> list[str]:
        parameters = {name: weight for name, weight in self.weights().items() if isinstance(weight, nn.Parameter)}
        return [name for name, weight in parameters.items() if name in self.pretrained and not weight.requires_grad]

    def _adopt(self, name: str, part: hub.Part, *settings: Any) -> None:
        """Records the part that was just set as the attribute `name`."""
        self.sources[name] = part.source
        self.settings[name] = [part.config, *settings]
        if part.commit:
            self.revisions[name] = part.commit
        self.pretrained |= {f"{name}.{weight}" for weight in part.loaded}

    def _add_lora(self, network: nn.Module, adapted: list[nn.Module]) -> None:
        """Freezes `network`, and gives adapters to the linear layers within `adapted`."""
        lora = self.config.lora
        if not lora.rank:
            return
        assert lora.rank != "auto"
        peft = import_peft()
        linear = _linear_layers(network, adapted)
        kinds = {name.rpartition(".")[2] for name in linear}
        unknown = [target for target in lora.targets if target not in kinds]
        if unknown:
            advice = suggest(unknown[0], kinds)
            raise UserError(f"model.lora.targets: no linear layer is named '{unknown[0]}'. {advice}")
        targets = [name for name in linear if name.rpartition(".")[2] in (lora.targets or kinds)]
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha or 2 * lora.rank,
            lora_dropout=self.config.dropout or 0.0,
            target_modules=targets,
            fan_in_fan_out=not isinstance(linear[targets[0]], nn.Linear),
        )
        peft.inject_adapter_in_model(config, network)


def _linear_layers(network: nn.Module, parents: list[nn.Module]) -> dict[str, nn.Module]:
    """The linear layers within these parts of the network, by name. GPT-2's Conv1D is a transposed one."""
    inside = {module for parent in parents for module in parent.modules()}
    linear = {}
    for name, module in network.named_modules():
        is_linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
        if is_linear and module in inside:
            linear[name] = module
    return linear
