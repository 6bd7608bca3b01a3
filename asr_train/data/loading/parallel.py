from asr_train.data.loading.workers import MOST_PROCESSES, loader_workers, map_chunks, usable_cores  # noqa: F401  # MOVED
