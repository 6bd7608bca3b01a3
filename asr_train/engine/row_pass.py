"""Has a frozen model go over the rows of a corpus before training, and keeps what it finds, to be found only once."""

import json
import logging
import time
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from asr_train.core.errors import counted
from asr_train.core.terminal import shows_progress
from asr_train.data.corpus import Corpus
from asr_train.data.loading.evaluation import Batching
from asr_train.data.sampling.requests import Topology
from asr_train.engine.memory import DECODING_BYTES_ON_A_CPU
from asr_train.engine.ranks import Ranks
from asr_train.storage.files import JsonRow, locked, read_rows
from asr_train.storage.retries import RetryPolicy

logger = logging.getLogger(__name__)

# Fixed, so that the results depend on no setting and no free memory.
_ROOM = {"cpu": DECODING_BYTES_ON_A_CPU, "cuda": 2 << 30}
_BATCHES_A_ROUND = 8  # after each round the results are on the disk
_REPORT_SECONDS = 60

# Is given a mask of the rows that are needed. Yields the results of each of this rank's batches, by row.
Batches = Callable[[Batching, np.ndarray], Generator[dict[int, JsonRow], None, None]]


class RowPass(NamedTuple):
    ranks: Ranks
    workers: int
    retry_policy: RetryPolicy

    def run(self, corpus: Corpus, what: str, stores: list[Path], batches: Batches) -> dict[int, JsonRow]:
        """By row of the index, on rank 0. The ranks share the work. The last store overrules, and gets, all results."""
        ranks = self.ranks
        results: dict[int, JsonRow] = {}
        if ranks.is_main:
            stores[-1].parent.mkdir(exist_ok=True)
            stored = [{each["row"]: each for each in read_rows(store)} for store in stores]
            results = {row: each for one in stored for row, each in one.items()}
            _append(stores[-1], [each for row, each in results.items() if row not in stored[-1] and corpus.chosen[row]])
        missing = corpus.chosen.copy()
        missing[list(results)] = False
        missing = ranks.from_main(missing)
        todo = int(missing.sum())
        logger.info("%s: %s to make, %d to reuse", corpus.name, counted(todo, what), len(corpus) - todo)
        # The batches are those of an uninterrupted pass, as a result may turn on the rounding in its batch.
        topology = Topology(ranks.rank, ranks.count)
        room = _ROOM[ranks.device.type]
        batching = Batching(topology=topology, workers=self.workers, retry_policy=self.retry_policy, room=room)
        bar = tqdm(
            desc="Labelling", total=todo, unit=" utterances", disable=not (ranks.is_main and shows_progress()), delay=1
        )
        reported = time.monotonic()
        with bar, closing(batches(batching, missing)) as found:
            while todo:
                chunk = list(islice(found, _BATCHES_A_ROUND))
                if not chunk:
                    break
                made = [{"row": row, **each} for batch in chunk for row, each in batch.items() if missing[row]]
                made = [each for part in ranks.gather(made) for each in part]
                if ranks.is_main:
                    results |= {each["row"]: each for each in made}
                    for store in stores:
                        _append(store, made)
                bar.update(len(made))
                todo -= len(made)
                if bar.disable and todo and time.monotonic() > reported + _REPORT_SECONDS:
                    reported = time.monotonic()
                    logger.info("%s: %s still to make", corpus.name, counted(todo, what))
        return results


def _append(store: Path, rows: list[JsonRow]) -> None:
    """Another run may share the store, and a killed one may have left half a line in it."""
    with locked(store.with_suffix(".lock")), store.open("a+b") as file:
        start = file.seek(max(0, file.tell() - (1 << 22)))
        file.truncate(start + file.read().rfind(b"\n") + 1)
        file.writelines(json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n" for row in rows)
