# BRIDGE
from dataclasses import replace
from pathlib import Path
from typing import Any

from asr_train.config.schema import RunConfig
from asr_train.data.corpus import Corpus
from asr_train.run.model_state import learn_from_targets, starting_state  # noqa: F401


def as_learnt_before(config: RunConfig, checkpoint: Path) -> RunConfig:
    return _with_language(config, starting_state(config, [], checkpoint))


def with_language_of_clips(config: RunConfig, corpora: list[Corpus]) -> RunConfig:
    return _with_language(config, starting_state(config, corpora, None))


def _with_language(config: RunConfig, state: dict[str, Any]) -> RunConfig:
    if not state.get("language"):
        return config
    changes: Any = {"language": state["language"]}
    return replace(config, model=replace(config.model, **changes))
