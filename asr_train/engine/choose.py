"""From the config to an engine."""

from asr_train.engine.base import Engine
from asr_train.engine.config import EngineSetup
from asr_train.engine.deepspeed import DeepSpeedEngine, import_deepspeed
from asr_train.engine.deepspeed_json import deepspeed_json
from asr_train.engine.ranks import Ranks
from asr_train.engine.replicated import ReplicatedEngine
from asr_train.models.contract import Recogniser


def check_engine(setup: EngineSetup, ranks: Ranks) -> None:
    """Finds mistakes before data are indexed or a model is built."""
    if setup.config.deepspeed.enabled:
        deepspeed_json(setup, ranks.count)
        import_deepspeed(ranks.device)


def create_engine(model: Recogniser, setup: EngineSetup, ranks: Ranks) -> Engine:
    if setup.config.deepspeed.enabled:
        return DeepSpeedEngine(model, setup, ranks)
    if setup.config.fsdp.enabled:
        from asr_train.engine.fsdp import FsdpEngine  # slow to import

        return FsdpEngine(model, setup, ranks)
    return ReplicatedEngine(model, setup, ranks)
