from asr_train.search.word_times import attended_words, monotonic_edges  # noqa: F401  # MOVED
