from asr_train.text.tokenizers import train_tokenizer  # noqa: F401  # MOVED
