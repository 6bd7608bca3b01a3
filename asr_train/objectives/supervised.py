from asr_train.objectives.contract import Supervised  # noqa: F401  # MOVED
