"""What a model must offer to be trained, saved and decoded."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from torch import Tensor, nn

from asr_train.core.batch import Batch
from asr_train.core.prefixes import plain_name
from asr_train.data.window_plan import WindowRules
from asr_train.models.encoders.base import StreamingEncoder
from asr_train.models.heads.base import Head
from asr_train.models.heads.own_methods import OwnCtc, OwnDecoder
from asr_train.models.outputs import Encoded, Term
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class ModelConfig:
    family: str = "conformer"
    freeze: list[str] = field(default_factory=list)

    source_keys: ClassVar[tuple[str, ...]] = ()  # the settings that only say where pretrained weights are
    learnt_keys: ClassVar[tuple[str, ...]] = ()  # the settings that a new run may fill in from its data


@dataclass(frozen=True)
class Origin:
    """Where a model's pretrained parts come from. By default, from what the config names."""

    sources: dict[str, str] = field(default_factory=dict)  # by part: the name or path that a model folder recorded
    settings: Path | None = None  # a model folder that holds all weights, so that the sources are not needed
    folder: Path | None = None  # the model folder that is being opened, whichever weights it holds
    revisions: dict[str, str] = field(default_factory=dict)  # by part: the Hub commit that was recorded


class Request(NamedTuple):
    """How a processor of transformers is asked for a model's inputs."""

    method: str
    options: dict[str, Any]  # besides `audio`
    answer_after: str | None = None  # what the model writes before the transcript ends with this

    def inputs(self, processor: Any, samples: np.ndarray) -> dict[str, Tensor]:
        found = getattr(processor, self.method)(audio=samples, **self.options)
        return {name: value for name, value in found.items() if isinstance(value, Tensor)}


EXPORT_RECIPE = "recogniser.json"  # in an export for transformers: its auto class, and its request
PLAIN_REQUEST = Request("__call__", {"sampling_rate": 16_000, "return_tensors": "pt"})


class StockExport(NamedTuple):
    """How a model becomes a folder that unmodified transformers loads."""

    network: Any  # the transformers model inside it
    auto_class: str  # what loads that
    source: str  # where its pretrained weights came from
    save_processor: Callable[[Path], None]
    # For a batch: the stock model's inputs besides the audio, and the log-probabilities that it must then give.
    predict: Callable[[Batch], tuple[dict[str, Tensor], Tensor]]
    trained_whole: list[str] | None = None  # modules that a LoRA adapter must carry along
    new_vocabulary: bool = False
    revision: str | None = None  # the source's commit, if it is on the Hub
    obstacle: str | None = None  # why this model cannot be exported, though its family can
    request: Request = PLAIN_REQUEST
    adapter_obstacle: str | None = None


class Recogniser(nn.Module, ABC):
    """A model's output for a clip must not depend on the other clips in its batch.

    Most models are a `ComposedModel`. One that is written as a single piece defines `counts`, `losses` and `blocks`,
    and for decoding either `blank` and `ctc_scores(batch)` or `start_generation(batch)`.
    """

    config_class: ClassVar[type[ModelConfig]] = ModelConfig
    vocabulary_weights: tuple[str, ...] = ()  # prefixes of the weights whose meaning depends on the tokenizer
    longest_clip = 120 * 16_000  # longer audio is transcribed in segments
    hub_types: ClassVar[tuple[str, ...]] = ()  # the `model_type`s of Hugging Face models that it runs as they are
    standardises_audio = False  # whether it starts from each waveform with a mean of 0 and a variance of 1

    def __init__(self, config: Any, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = tokenizer
        self.sources: dict[str, str] = {}  # by part: where pretrained weights came from
        self.revisions: dict[str, str] = {}  # by part: the commit, for those from the Hub
        self.pretrained: set[str] = set()  # the names of those weights

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, Tensor]:
        """[rows] on the host for each term: what each row adds to its denominator. Runs no forward pass."""

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Term]: ...

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The units of sharding, recomputation and compilation. Every forward pass must call each of them."""

    def repeated_blocks(self) -> list[nn.Module]:
        """Those that one forward pass may call several times. They must use all of their parameters."""
        return []

    @property
    def skips_parameters(self) -> bool:
        """Whether a block may leave some of its parameters unused, as LayerDrop and idle experts do."""
        return False

    @property
    def default_language(self) -> str | None:
        """Of the utterances that name none, if the model has been told."""
        return getattr(self.config, "language", None)

    @property
    def takes_language(self) -> bool:
        """Whether the setting `language` changes what it writes."""
        return hasattr(self.config, "language")

    @property
    def is_wholly_pretrained(self) -> bool:
        """Whether it has no random weights, apart from adapters, which start without effect."""
        return all(name in self.pretrained or ".lora_" in name for name in self.weights())

    @property
    def tracing_obstacle(self) -> str | None:
        """Why it cannot be written as one graph, if that is known."""
        return None

    @property
    def streaming_encoder(self) -> StreamingEncoder | None:
        """Its encoder, if that can read audio a chunk at a time."""
        return None

    @property
    def generates(self) -> bool:
        """Whether `start_generation(batch)` gives a `Generation`."""
        return hasattr(self, "start_generation")

    def named_heads(self) -> dict[str, Head]:
        """What the model can do. The first head decodes by default; a model without heads cannot transcribe."""
        own: Any = self
        heads: dict[str, Head] = (
            {"ctc": OwnCtc(own.blank)} if hasattr(own, "ctc_scores") and hasattr(own, "blank") else {}
        )
        return heads | ({"decoder": OwnDecoder(self)} if self.generates else {})

    def encode_for_heads(self, batch: Batch) -> Encoded:
        """What the heads compute their losses from."""
        own: Any = self
        if "ctc" in self.named_heads():
            return Encoded(*own.ctc_scores(batch))
        return Encoded(batch.waveforms, batch.lengths)

    def encode_for_search(self, batch: Batch, encoded: Encoded | None = None) -> Encoded:
        """What the heads decode from. `encoded` is the result of `encode_for_heads`, if the caller has it."""
        return encoded or self.encode_for_heads(batch)

    def losses_from(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        """As `losses`, for a caller that has encoded the batch already."""
        return self.losses(batch)

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        """Whether each clip can be trained on, given its length, its tokens, and how many repeat the one before."""
        return np.ones(len(samples), bool)

    def cost(self, samples: np.ndarray) -> np.ndarray:
        """How many samples the model computes for each clip."""
        return samples

    def training_cost(self, samples: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """As `cost`, with what the losses add. Micro-batches are balanced by it."""
        return self.cost(samples)

    def check_labels(self, languages: Collection[str | None], tasks: Collection[str | None], training: bool) -> None:
        """Refuses a data set's languages or tasks, before any of it is used. None stands for rows without one."""
        if training and (others := sorted({task for task in tasks if task and task.lower() != "transcribe"})):
            logger.warning(
                "Some utterances have the task %s. This model takes none, so it learns their text as a transcript.",
                " or ".join(others),
            )

    def window_rules(self) -> WindowRules | None:
        """How its training clips are joined into windows, if it decodes long audio a window at a time."""
        return None

    def learn_settings(self, target_tokens: Callable[[], set[int | None]], start: dict[str, Any]) -> None:
        """Lets a new run's model fill in its `learnt_keys`.

        `target_tokens` gives the tokens of the training transcripts, with None if one is empty. `start` has the
        settings of the model whose weights it starts from.
        """

    def head_weights(self, head: str) -> list[str]:
        """Prefixes of the weights that only this head uses, in a model that has several."""
        return []

    def thaw_steps(self) -> dict[str, int]:
        """Maps a parameter prefix to the last step at which it is frozen. Until then its gradient must be zero."""
        return {}

    def lr_scale(self, weight: str) -> float:
        """For a weight that `optim.lr_scales` does not cover."""
        return 1.0

    def default_excludes(self) -> list[str]:
        """Frozen, pretrained weights that checkpoints leave out without being asked."""
        return []

    def as_speech_encoder(self) -> "Recogniser | None":
        """Drops the heads, so that a speech LLM can use `encode`, `output_frames` and `width`. None if it cannot."""
        return None

    def transformers_export(self) -> StockExport | None:
        """None if transformers has no class for this model."""
        return None

    @classmethod
    def runs(cls, hub_config: Any) -> bool:
        """Whether it is the family for the Hugging Face model with this config."""
        return hub_config.model_type in cls.hub_types

    @classmethod
    def vocabulary_weights_for(cls, config: Any) -> tuple[str, ...]:
        """Before the model is built."""
        return cls.vocabulary_weights

    @classmethod
    def published_settings(cls, language: str | None) -> dict[str, Any]:
        """The settings with which a model of `hub_types` behaves as its makers intend."""
        return {}

    @classmethod
    def needs_language(cls, config: Any) -> bool:
        """Whether it must be told the language of what it is trained on, through a setting `language`."""
        return False

    @classmethod
    def own_tokenizer(cls, config: Any) -> Tokenizer | None:
        """The tokenizer that comes with pretrained weights."""
        return None

    @classmethod
    def create(cls, config: Any, tokenizer: Tokenizer, origin: Origin) -> Self:
        return cls(config, tokenizer)

    def save_settings(self, folder: Path) -> None:
        """Writes what `create` will need besides the config and the tokenizer."""

    def weights(self, aliases: bool = False) -> dict[str, Tensor]:
        """Parameters and saved buffers by plain name. Without `aliases`, a tied weight has only its first name."""
        named = {plain_name(name): tensor for name, tensor in self.state_dict(keep_vars=True).items()}
        first_names = {id(tensor): name for name, tensor in reversed(named.items())}
        return {name: tensor for name, tensor in named.items() if aliases or first_names[id(tensor)] == name}


class Forward(Protocol):
    """Calls `compute(model, batch)` on the model's device; in training, inside the engine's wrapper and autocast."""

    def __call__(self, compute: Callable[[Recogniser, Batch], T], batch: Batch) -> T: ...
