from asr_train.search.generation import before_the_loop, loop_period  # noqa: F401  # MOVED
