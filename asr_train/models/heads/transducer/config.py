from asr_train.models.heads.transducer.head import TransducerConfig  # noqa: F401  # MOVED
