from asr_train.text.arpa import ARPA, arpa_lines  # noqa: F401  # MOVED
