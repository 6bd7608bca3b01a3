"""Has a run's starting model go over long utterances before the first step, to time their words."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from asr_train.checkpoint.start import StartingPoint
from asr_train.core.errors import UserError
from asr_train.core.seeds import derive_seed
from asr_train.data.config import DataConfig
from asr_train.data.corpus import Corpus
from asr_train.data.loading.evaluation import Batching
from asr_train.engine.config import EngineSetup
from asr_train.engine.frozen import whole_copy
from asr_train.engine.memory import is_out_of_memory
from asr_train.engine.ranks import Ranks
from asr_train.engine.row_pass import RowPass
from asr_train.models.contract import Forward, Recogniser
from asr_train.storage.files import JsonRow, cache_folder
from asr_train.storage.retries import RetryPolicy

# Is given the model, and a mask of the rows that are needed. Yields the results of this rank's batches, by row.
Work = Callable[[Recogniser, Forward, Batching, np.ndarray], Generator[dict[int, JsonRow], None, None]]


class Purpose(NamedTuple):
    """What a pass is for, in the words of its messages."""

    subject: str  # what needs the starting model
    result: str  # what is made of each row
    remedy: str  # for a lack of memory


class Aligner:
    """A frozen copy of the starting model, which is built once it is needed. Its results are cached for other runs."""

    def __init__(
        self,
        purpose: Purpose,
        start: StartingPoint,
        ranks: Ranks,
        data: DataConfig,
        setup: EngineSetup,
        retry_policy: RetryPolicy,
    ) -> None:
        self.purpose = purpose
        self.start = start
        self.setup = setup
        self.cache = cache_folder(data.cache_dir)
        self.row_pass = RowPass(ranks, data.workers(ranks.device.type == "cuda"), retry_policy)
        self.recorded_hash: str | None = None  # of the weights that made the results which the run has stored

    @cached_property
    def _frozen(self) -> tuple[Recogniser, Forward]:
        try:
            model = self.start.model(self.recorded_hash)
        except UserError as error:
            raise UserError(f"{self.purpose.subject} needs the model that the run began with. {error}") from error
        return model, whole_copy(model, self.setup, self.row_pass.ranks.device)

    def run(self, corpus: Corpus, settings: object, work: Work) -> dict[int, JsonRow]:
        """The results for the chosen rows, on rank 0. `settings` is all else that they depend on."""
        with self._explaining_memory():
            model, forward = self._frozen
            of_the_model = (self.start.hash, model.config, model.stored_state())
            key = derive_seed(self.purpose.result, corpus.index.meta["fingerprint"], *of_the_model, settings)
            store = self.cache / f"aligned-{key:016x}-{self.setup.frozen_form}.jsonl"
            results = self.row_pass.run(corpus, self.purpose.result, [store], partial(work, model, forward))
        return {row: results[row] for row in sorted(results) if corpus.chosen[row]}

    @contextmanager
    def _explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"Out of memory while a whole copy of the model timed the long utterances. {self.purpose.remedy}."
            ) from error
