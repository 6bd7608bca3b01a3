"""Chooses the settings that a fine-tune leaves at `auto`, from its model and its data."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

from asr_train.config.resolvers import stored_model_section
from asr_train.config.schema import RunConfig
from asr_train.core.schema import build
from asr_train.data.corpus import Corpus, scorable, without_kept
from asr_train.models.config import LoraConfig, PretrainedConfig
from asr_train.models.contract import Recogniser
from asr_train.objectives.config import SupervisedConfig
from asr_train.run.starting_model import StartingModel
from asr_train.training.selection import SELF_TAUGHT_SHARES, START_SHARES

logger = logging.getLogger(__name__)

_PARAMETERS = 38e6  # a model of up to this size gets the next rate
_RATE = 1e-4
_HOURS_AT_FULL_RATE = 0.5
_LEAST_SHARE_OF_RATE = 0.4
_ADAPTER_RATE = 1e-3
_EPOCHS = 3.2  # on an hour of speech
_FEWEST_EPOCHS = 2
_LEAST_HOURS = 0.05
_ANCHOR_WEIGHT = 3.0

_LORA_RANK = 16
_LARGE_PARAMETERS = 500e6  # with gradients and AdamW's states they take 8 GB
_HOURS_FOR_ALL_WEIGHTS = 100


class Task(Enum):
    """What there is to learn, with its factors on the rate and on the epochs."""

    DOMAIN = ("speech that the model partly knows", 1, 1)
    LANGUAGE = ("speech that is new to the model", 3, 2.5)
    HEAD = ("a new output layer", 3, 8)

    def __init__(self, words: str, rate_factor: float, epoch_factor: float) -> None:
        self.words = words
        self.rate_factor = rate_factor
        self.epoch_factor = epoch_factor


def leaves_a_choice(config: RunConfig) -> bool:
    """Whether anything depends on the task, which takes the starting model's time to find."""
    if isinstance(config.model, PretrainedConfig) and config.objective == SupervisedConfig():
        return True
    return "auto" in (config.optim.lr, config.train.default_epochs, _lora_rank(config))


def task_of(start: StartingModel) -> Task:
    if start.model is None:
        return Task.HEAD
    labelled = [scorable(corpus) for corpus in without_kept(start.train)]
    largest = max(labelled, key=lambda corpus: corpus.seconds)
    if largest and not start.sample(largest).is_understood:
        return Task.LANGUAGE
    return Task.DOMAIN


def without_open_lora(config: RunConfig) -> RunConfig:
    """A config from which the starting model can be built: with the adapters that it has, and no others."""
    if _lora_rank(config) != "auto":
        return config
    stored = stored_model_section(config.init_from.path).get("lora") or {}
    return replace(config, model=replace(config.model, lora=build(LoraConfig, stored, "model.lora")))


def with_lora_chosen(config: RunConfig, task: Task, start: StartingModel) -> RunConfig:
    """A large model gets adapters, unless it has more to learn than they hold."""
    if _lora_rank(config) != "auto":
        return config
    as_it_comes = without_open_lora(config)
    if _lora_rank(as_it_comes):
        return as_it_comes
    rank = 0
    # Whoever sets a rate or freezes a part has the model's own weights in mind.
    is_planned = config.optim.lr != "auto" or config.model.freeze or vars(config.model).get("freeze_encoder")
    has_little_to_learn = task is Task.DOMAIN and _hours(start.train) < _HOURS_FOR_ALL_WEIGHTS
    if has_little_to_learn and not is_planned and start.model and _parameters(start.model) > _LARGE_PARAMETERS:
        rank = _LORA_RANK
        logger.info("The model is large, so it gets LoRA of rank %d. model.lora.rank=0 trains all weights.", rank)
    return replace(config, model=replace(config.model, lora=replace(config.model.lora, rank=rank)))


def with_the_rest_chosen(
    config: RunConfig, task: Task, model: Recogniser, train: list[Corpus], validates: bool
) -> RunConfig:
    chosen: dict[str, Any] = {}
    hours = _hours(train)
    if config.optim.lr == "auto":
        chosen["optim.lr"] = _rate(model, task, hours)
        config = replace(config, optim=replace(config.optim, lr=chosen["optim.lr"]))
    if config.train.default_epochs == "auto":
        count = epochs(hours, task)
        config = replace(config, train=replace(config.train, default_epochs=count))
        if not (config.train.max_steps or config.train.max_epoch):
            chosen["train.default_epochs"] = count
    if isinstance(config.objective, SupervisedConfig) and config.objective.anchor_weight == "auto":
        weight = _anchor_weight(model, task)
        config = replace(config, objective=replace(config.objective, anchor_weight=weight))
        if weight:
            chosen["objective.anchor_weight"] = weight
    if not validates and _should_mix_unseen(config, task, model):
        share = start_shares(train)[0]
        chosen["checkpoint.start_share"] = share
        config = replace(config, checkpoint=replace(config.checkpoint, start_share=share))
    if chosen:
        logger.info(
            "Chosen for %.0f M parameters, %.2g h of audio and %s: %s",
            _parameters(model) / 1e6,
            hours,
            task.words,
            " ".join(f"{key}={value:g}" for key, value in chosen.items()),
        )
    return config


def start_shares(train: Sequence[Corpus]) -> tuple[float, ...]:
    """The start's shares in final/ that are worth a trial, from the most."""
    if all(corpus.is_self_labelled for corpus in without_kept(train)):
        return SELF_TAUGHT_SHARES
    return START_SHARES


def peak_rate(parameters: int, hours: float, task: Task, of_adapters: bool = False) -> float:
    """The rate falls with the model's size. That of adapters does not, since their rank stays the same."""
    if of_adapters:
        return _ADAPTER_RATE
    smallness = min(_PARAMETERS / parameters, 1)
    rate = _RATE * task.rate_factor * smallness**0.5
    if task is Task.DOMAIN and hours > _HOURS_AT_FULL_RATE:  # more steps at that rate would only forget more
        rate *= max(_HOURS_AT_FULL_RATE / hours, _LEAST_SHARE_OF_RATE)
    return rate


def epochs(hours: float, task: Task) -> int:
    """Sixteen times the data get half the epochs."""
    for_a_domain = max(_EPOCHS * max(hours, _LEAST_HOURS) ** -0.25, _FEWEST_EPOCHS)
    return round(for_a_domain * task.epoch_factor)


def _rate(model: Recogniser, task: Task, hours: float) -> float:
    adapter = next((name for name in model.weights() if ".lora_" in name), None)
    rate = peak_rate(_parameters(model), hours, task, of_adapters=bool(adapter))
    if adapter:
        rate /= model.lr_scale(adapter) or 1  # some families multiply the rate for their adapters
    return float(f"{rate:.2g}")


def _anchor_weight(model: Recogniser, task: Task) -> float:
    """A model that is told no language cannot keep its outputs on the sounds of one that it must learn."""
    if not _has_much_to_keep(model) or "transducer" in model.named_heads():
        return 0.0
    if task is Task.HEAD or (task is Task.LANGUAGE and not (model.languages and model.languages.detects)):
        return 0.0
    return _ANCHOR_WEIGHT


def _should_mix_unseen(config: RunConfig, task: Task, model: Recogniser) -> bool:
    """Whether final/ gets a share of the start although no validation can try that. It would spoil a new language."""
    is_open = config.checkpoint.start_share == "auto" and config.checkpoint.final == "auto"
    is_supervised = isinstance(config.objective, SupervisedConfig)
    return is_open and is_supervised and _has_much_to_keep(model) and task is Task.DOMAIN


def _has_much_to_keep(model: Recogniser) -> bool:
    """Whether it is a published recogniser that starts as it was published."""
    return bool(model.pretrained) and model.is_wholly_pretrained and model.has_usual_input


def _lora_rank(config: RunConfig) -> int | str:
    if isinstance(config.model, PretrainedConfig):
        return config.model.lora.rank
    return 0


def _parameters(model: Recogniser) -> int:
    return sum(weight.numel() for weight in model.parameters())


def _hours(train: list[Corpus]) -> float:
    return sum(corpus.seconds for corpus in without_kept(train)) / 3600
