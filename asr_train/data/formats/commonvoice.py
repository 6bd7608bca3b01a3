from asr_train.data.formats.clip_tables import locale_in_name  # noqa: F401  # MOVED
