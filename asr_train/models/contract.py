"""The contract of a model, which is trained, saved and decoded, and of its family, which builds it."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from asr_train.core.batch import Batch, Featuriser
from asr_train.core.errors import UserError
from asr_train.core.prefixes import plain_name
from asr_train.core.windows import WindowRules
from asr_train.models.config import ModelConfig
from asr_train.models.encoders.base import StreamingEncoder
from asr_train.models.frozen_outputs import FrozenOutputs
from asr_train.models.heads.base import Head
from asr_train.models.heads.own_methods import OwnCtc, OwnDecoder
from asr_train.models.language import AUTO, LanguageRule, LanguageState, model_language
from asr_train.models.outputs import Encoded, Term
from asr_train.models.script_rule import ScriptRule
from asr_train.models.streaming import USUAL_CHUNK_MS, StreamSession
from asr_train.search.generation import Generation
from asr_train.search.hypothesis import SearchOptions
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """What a model is built from besides its config. By default, its pretrained parts are those in the config."""

    sources: dict[str, str] = field(default_factory=dict)  # by part: the name or path that a model folder recorded
    settings: Path | None = None  # a model folder that holds all weights, so that the sources are not needed
    folder: Path | None = None  # the model folder that is being opened, whichever weights it holds
    revisions: dict[str, str] = field(default_factory=dict)  # by part: the Hub commit that was recorded
    state: Mapping[str, Any] = field(default_factory=dict)  # what its run has found out so far


class Request(NamedTuple):
    """A call that asks a processor of transformers for a model's inputs."""

    method: str
    options: dict[str, Any]  # besides `audio`
    answer_after: str | None = None  # what the model writes before the transcript ends with this

    def inputs(self, processor: Any, samples: np.ndarray) -> dict[str, Tensor]:
        found = getattr(processor, self.method)(audio=samples, **self.options)
        return {name: value for name, value in found.items() if isinstance(value, Tensor)}


EXPORT_RECIPE = "recogniser.json"  # in an export for transformers: its auto class, and its request
PLAIN_REQUEST = Request("__call__", {"sampling_rate": 16_000, "return_tensors": "pt"})


class StockExport(NamedTuple):
    """The recipe by which a model becomes a folder that unmodified transformers loads."""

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


@runtime_checkable
class ScoresFrames(Protocol):
    """A model that is written as one piece, and is decoded by CTC."""

    blank: int

    def ctc_scores(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Log-probabilities of [rows, frames, classes], and the frames of each row on the host."""


@runtime_checkable
class GeneratesTokens(Protocol):
    """A model that is written as one piece, and is decoded token by token."""

    def start_generation(self, batch: Batch) -> Generation: ...


class Recogniser(nn.Module, ABC):
    """A speech recognition model. Its output for a clip must not depend on the other clips in its batch.

    Most models are a `ComposedModel`. One that is written as a single piece defines `counts`, `losses` and `blocks`,
    and for decoding the members of `ScoresFrames` or `GeneratesTokens`.
    """

    config_class: ClassVar[type[ModelConfig]] = ModelConfig
    vocabulary_weights: tuple[str, ...] = ()  # prefixes of the weights whose meaning depends on the tokenizer
    longest_clip = 120 * 16_000  # longer audio is transcribed in segments
    standardises_audio = False  # whether it starts from each waveform with a mean of 0 and a variance of 1
    shares_encoding = True  # whether a search may use what was encoded for the losses
    has_usual_input = True  # false if it is trained on another kind of input than its pretrained weights know
    languages: LanguageRule | None = None  # only if it can be told a language; otherwise that restricts its script
    language_state = LanguageState()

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
        """The language of the utterances that name none, if the model has one."""
        return model_language(self.config, vars(self.language_state))

    @property
    def language_is_prior(self) -> bool:
        """Whether its own language yields to speech that is clearly in another."""
        return self.languages is None or self.languages.preferred is not None

    @cached_property
    def script_rule(self) -> ScriptRule:
        return ScriptRule(self.tokenizer, self.language_state.scripts)

    def set_language_state(self, state: LanguageState) -> None:
        self.language_state = state
        vars(self).pop("script_rule", None)
        if self.languages:
            self.languages.adopt(self.default_language, state)

    def require_language(self, language: str) -> None:
        """Refuses a call's language, unless the model can go by it."""
        if self.languages:
            self.languages.require(language)
        elif language != AUTO:
            self.script_rule.require(language)

    def foreign_tokens(self, language: str | None) -> tuple[int, ...]:
        """The tokens that it must not write for speech in this language."""
        if self.languages or not language or language == AUTO:
            return ()
        return self.script_rule.foreign_tokens(language)

    def settings_for_language(self, language: str) -> dict[str, Any]:
        """The settings with which it must be opened again for this language, if that needs other weights."""
        return {}

    def language_scores(self, batch: Batch, encoded: Encoded) -> list[dict[str, float]]:
        """For each row, the log-probability of each language. Only a model whose `languages` detect has them."""
        raise NotImplementedError

    @property
    def is_wholly_pretrained(self) -> bool:
        """Whether it has no random weights, apart from adapters, which start without effect."""
        return all(name in self.pretrained or ".lora_" in name for name in self.weights())

    @property
    def tracing_obstacle(self) -> str | None:
        """The reason why it cannot be written as one graph, if that is known."""
        return None

    @property
    def streaming_encoder(self) -> StreamingEncoder | None:
        """Its encoder, if that can read audio a chunk at a time."""
        return None

    @property
    def usual_chunk_ms(self) -> int:
        """The chunk size of `open_stream`, if none is given or stored."""
        return USUAL_CHUNK_MS

    def named_heads(self) -> dict[str, Head]:
        """The heads by name. The first decodes by default; a model without heads cannot transcribe."""
        heads: dict[str, Head] = {}
        if isinstance(self, ScoresFrames):
            heads["ctc"] = OwnCtc(self.blank)
        if isinstance(self, GeneratesTokens):
            heads["decoder"] = OwnDecoder(self)
        return heads

    def featuriser(self) -> Featuriser | None:
        """The function that makes a clip's inputs in the loader's workers. None if it reads the waveforms."""
        return None

    def encode_batch(self, batch: Batch, for_search: bool = False) -> Encoded:
        """The encoder's output, from which the heads compute their losses or search."""
        if isinstance(self, ScoresFrames):
            return Encoded(*self.ctc_scores(batch))
        return Encoded(batch.waveforms, batch.lengths)

    def encode_briefly(self, batch: Batch) -> Encoded:
        """The cheapest encoding that still tells the language."""
        return self.encode_batch(batch, for_search=True)

    def decode_roughly(self) -> None:
        """Lets its searches use a cheaper encoding, which changes a few words. It follows `calibrate`."""

    def with_prompts(self, encoded: Encoded, batch: Batch) -> Encoded:
        """The encoding of the same audio, for rows that have since been given their languages."""
        return encoded

    def open_stream(self, head: Head, options: SearchOptions, chunk_ms: int) -> StreamSession | None:
        """A session that decodes live audio with this head. None if the model cannot stream."""
        return None

    def losses_from(self, encoded: Encoded, batch: Batch) -> dict[str, Term]:
        """The terms of `losses`, for a caller that has encoded the batch already."""
        return self.losses(batch)

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray:
        """Whether each clip can be trained on, given its length, its tokens, and how many repeat the one before."""
        return np.ones(len(samples), bool)

    def cost(self, samples: np.ndarray) -> np.ndarray:
        """The number of samples that the model computes for each clip."""
        return samples

    def decoding_bytes(self, hypotheses: int) -> float | None:
        """The memory that a search takes for each sample of `cost`, if that is known."""
        return None

    def training_cost(self, samples: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """The cost of each clip with what the losses add. Micro-batches are balanced by it."""
        return self.cost(samples)

    def check_labels(self, languages: Collection[str | None], tasks: Collection[str | None], training: bool) -> None:
        """Refuses a data set's languages or tasks, before any of it is used. None stands for rows without one."""
        if self.languages:
            self.languages.check(languages, training)
        others = sorted({task for task in tasks if task and task.lower() != "transcribe"})
        if training and others:
            raise UserError(
                f"Some utterances have the task {' or '.join(others)}, and this model takes none. Remove those rows. "
                "To train on their text as it is, set \"data.columns={task:'',target_language:''}\"."
            )

    def window_rules(self) -> WindowRules | None:
        """The rules by which training clips are joined into windows, if it decodes long audio a window at a time."""
        return None

    def calibrate(self, device: torch.device) -> None:
        """Completes the state of a new run's model from its own weights, which are not placed yet."""

    def hold_whole_weights(self) -> None:
        """Is called once its weights are placed for good. No engine calls it that shards them."""

    def keep_frozen_outputs(self, outputs: FrozenOutputs) -> None:
        """Lets it keep what frozen layers give, where that depends on nothing but a clip's samples."""

    def learn_state(self, target_tokens: Callable[[], set[int | None]], start: Mapping[str, Any]) -> None:
        """Completes the state of a new run's model from its data.

        `target_tokens` gives the tokens of the training transcripts, with None if one is empty. `start` is the
        state of the model whose weights it starts from.
        """

    def stored_state(self) -> dict[str, Any]:
        """The `state` of model.json: what its run has found out. It comes back as `Origin.state`."""
        return self.language_state.as_stored()

    def head_weights(self, head: str) -> list[str]:
        """Prefixes of the weights that only this head uses, in a model that has several."""
        return []

    def lr_scale(self, weight: str) -> float:
        """The factor on the learning rate of a weight that `optim.lr_scales` does not cover."""
        return 1.0

    def decays(self, weight: str) -> bool:
        """Whether weight decay applies to this matrix. It never does to biases and norms."""
        return True

    def default_excludes(self) -> list[str]:
        """Frozen, pretrained weights that checkpoints leave out without being asked."""
        return []

    def as_speech_encoder(self) -> "Recogniser | None":
        """Drops the heads, so that a speech LLM can use `encode_batch`, `output_frames` and `width`. None if not."""
        return None

    def transformers_export(self) -> StockExport | None:
        """The recipe of its export for transformers. None if that has no class for this model."""
        return None

    def save_settings(self, folder: Path) -> None:
        """Writes what its family will need to build it, besides the config, the state and the tokenizer."""

    def weights(self, aliases: bool = False) -> dict[str, Tensor]:
        """Parameters and saved buffers by plain name. Without `aliases`, a tied weight has only its first name."""
        named = {plain_name(name): tensor for name, tensor in self.state_dict(keep_vars=True).items()}
        if aliases:
            return named
        first_names = {id(tensor): name for name, tensor in reversed(named.items())}
        return {name: tensor for name, tensor in named.items() if first_names[id(tensor)] == name}


class Family(ABC):
    """A value of `model.family`: it builds models, and says what must be known before one is built."""

    config_class: type[ModelConfig]

    @abstractmethod
    def create(self, config: Any, tokenizer: Tokenizer, origin: Origin) -> Recogniser: ...

    def runs(self, hub_config: Any) -> bool:
        """Whether it is the family for the Hugging Face model with this config."""
        return False

    def published_settings(self) -> dict[str, Any]:
        """The settings with which such a model behaves as its makers intend."""
        return {}

    def own_tokenizer(self, config: Any) -> Tokenizer | None:
        """The tokenizer that comes with the pretrained weights."""
        return None

    def vocabulary_weights(self, config: Any) -> tuple[str, ...]:
        """The `vocabulary_weights` that the model will have."""
        return ()

    def needs_language(self, config: Any) -> bool:
        """Whether the model must be told the language of what it is trained on."""
        return False


class ClassFamily(Family):
    """The family of a class that is built from its config and tokenizer alone, such as a user's own."""

    def __init__(self, model_class: type[Recogniser]) -> None:
        self.model_class = model_class
        self.config_class = model_class.config_class

    def create(self, config: Any, tokenizer: Tokenizer, origin: Origin) -> Recogniser:
        return self.model_class(config, tokenizer)

    def vocabulary_weights(self, config: Any) -> tuple[str, ...]:
        return self.model_class.vocabulary_weights


class Forward(Protocol):
    """Calls `compute(model, batch)` on the model's device; in training, inside the engine's wrapper and autocast."""

    def __call__(self, compute: Callable[[Recogniser, Batch], T], batch: Batch) -> T: ...
