"""What the pretrained families share: their settings, LoRA, and the record of where their weights came from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from torch import nn

from asr_train.core.errors import UserError, import_extra, suggest
from asr_train.core.schema import Fraction, Positive, up_to
from asr_train.models import hub
from asr_train.models.composed import ComposedModel
from asr_train.models.contract import ModelConfig, Origin
from asr_train.text.tokenizers import Tokenizer


@dataclass(frozen=True)
class LoraConfig:
    rank: Annotated[int, up_to(4_096, least=0)] = 0  # 0: no LoRA
    alpha: Positive | None = None  # by default twice the rank
    targets: list[str] = field(default_factory=list)  # by default every linear layer in a block

    def __post_init__(self) -> None:
        if not self.rank and (self.alpha or self.targets):
            raise UserError("model.lora.alpha and targets act only with LoRA on. Set model.lora.rank, such as 16.")


@dataclass(frozen=True)
class PretrainedConfig(ModelConfig):
    pretrained: str = ""
    dropout: Fraction | None = None  # by default the pretrained model's own
    lora: LoraConfig = field(default_factory=LoraConfig)
    revision: str | None = None

    source_keys: ClassVar[tuple[str, ...]] = ("pretrained", "revision")


class Pretrained(ComposedModel):
    def __init__(self, config: Any, tokenizer: Tokenizer, origin: Origin) -> None:
        super().__init__(config, tokenizer)
        self.settings: dict[str, list[Any]] = {}  # by part: objects with `save_pretrained`

    @classmethod
    def create(cls, config: Any, tokenizer: Tokenizer, origin: Origin) -> Self:
        return cls(config, tokenizer, origin)

    def save_settings(self, folder: Path) -> None:
        for part, settings in self.settings.items():
            with hub.quietly():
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
        self.revisions |= {name: part.commit} if part.commit else {}
        self.pretrained |= {f"{name}.{weight}" for weight in part.loaded}

    def _add_lora(self, network: nn.Module, adapted: list[nn.Module]) -> None:
        """Freezes `network`, and gives adapters to the linear layers within `adapted`."""
        lora = self.config.lora
        if not lora.rank:
            return
        peft = import_extra("peft", "pretrained")
        inside = {module for parent in adapted for module in parent.modules()}
        linear = {
            name: module
            for name, module in network.named_modules()
            if module in inside and (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        }
        kinds = {name.rpartition(".")[2] for name in linear}
        for target in set(lora.targets) - kinds:
            raise UserError(f"model.lora.targets: no linear layer is named '{target}'. {suggest(target, kinds)}")
        targets = [name for name in linear if name.rpartition(".")[2] in (lora.targets or kinds)]
        transposed = not isinstance(linear[targets[0]], nn.Linear)
        settings = {"lora_alpha": lora.alpha or 2 * lora.rank, "lora_dropout": self.config.dropout or 0.0}
        config = peft.LoraConfig(r=lora.rank, target_modules=targets, fan_in_fan_out=transposed, **settings)
        peft.inject_adapter_in_model(config, network)
