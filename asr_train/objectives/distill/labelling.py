"""Has a teacher transcribe training data, once, and makes of that a corpus that holds its transcripts."""

import json
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np

from asr_train.core.errors import UserError
from asr_train.core.problems import Problem, Reason
from asr_train.core.seeds import derive_seed
from asr_train.data.corpus import Corpus, untranscribed
from asr_train.data.formats.native import as_row
from asr_train.data.formats.source import ReadOptions
from asr_train.data.index.cache import open_index
from asr_train.data.index.measured import Measurements
from asr_train.data.loading.evaluation import Batching
from asr_train.data.retries import RetryPolicy
from asr_train.engine.ranks import Ranks
from asr_train.engine.row_pass import RowPass
from asr_train.inference.corpus import transcribe_corpus
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcript import Transcript
from asr_train.models.contract import Forward
from asr_train.storage.jsonl import JsonRow, finite
from asr_train.storage.run_files import LABELS
from asr_train.storage.writing import new_file

ID_SUFFIX = "#teacher"  # of the teacher's version of a row that has a transcript already


@dataclass(frozen=True)
class Labeller:
    name: str
    key: int  # of all that decides the teacher's transcripts, but for the precision
    precision: str
    transcriber: Transcriber
    forward: Forward
    min_confidence: float
    ranks: Ranks
    run_folder: Path
    cache: Path
    allow_commands: bool
    workers: int
    retry_policy: RetryPolicy
    measured: Measurements

    def label(self, corpus: Corpus, transcribed_too: bool) -> Corpus:
        """Rows without a transcript get the teacher's. With `transcribed_too`, the others are there twice."""
        index = corpus.index
        wanted = (untranscribed(index) | transcribed_too) & corpus.chosen & (index.samples > 0)
        if not wanted.any():
            return corpus
        key = f"{derive_seed(self.key, index.meta['fingerprint']):016x}"
        # The run keeps its own copy, so that it resumes with the same transcripts wherever it goes on.
        stores = [self.cache / f"transcripts-{key}-{self.precision}.jsonl", self.run_folder / LABELS / f"{key}.jsonl"]
        heard = replace(corpus, chosen=wanted)
        row_pass = RowPass(self.ranks, self.workers, self.retry_policy)
        labels = row_pass.run(heard, "teacher's transcript", stores, partial(self._transcribe, heard))
        manifest = stores[1].with_suffix(f".{'all' if transcribed_too else 'filled'}.manifest.jsonl")
        with self.ranks.main_first():
            left_out = self._write(corpus, wanted, labels, manifest) if self.ranks.is_main else []
            options = ReadOptions("asr_train", allow_commands=self.allow_commands, allow_remote=index.meta["is_remote"])
            new = open_index(str(manifest), options, self.cache)
        self.measured.apply(manifest.stem, new)
        return Corpus(corpus.name, new, np.ones(len(new), bool), corpus.weight, filtered=self.ranks.from_main(left_out))

    def _transcribe(
        self, corpus: Corpus, batching: Batching, needed: np.ndarray
    ) -> Generator[dict[int, JsonRow], None, None]:
        with closing(transcribe_corpus(corpus, self.transcriber, self.forward, batching, needed)) as batches:
            for batch in batches:
                yield {row: self._label(corpus, row, transcript) for row, transcript in batch.transcripts.items()}

    def _label(self, corpus: Corpus, row: int, transcript: Transcript) -> JsonRow:
        heard = {"text": transcript.text, "confidence": finite(transcript.confidence) or 0.0}
        return {"id": corpus.index[row].id, **heard, "model_labelled": True, "teacher": self.name}

    def _write(self, corpus: Corpus, wanted: np.ndarray, labels: dict[int, JsonRow], manifest: Path) -> list[Problem]:
        """Returns the rows that got no transcript."""
        left_out = []
        with new_file(manifest) as staged, staged.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for row, utterance in compress(enumerate(corpus.index), corpus.chosen):
                versions = [] if wanted[row] and utterance.text is None else [utterance]
                key = utterance.id + ID_SUFFIX * len(versions)
                if wanted[row] and row not in labels:
                    left_out.append(Problem(key, Reason.UNREADABLE_FOR_TEACHER))
                elif wanted[row] and (confidence := labels[row]["confidence"]) < self.min_confidence:
                    setting = f"objective.min_confidence={self.min_confidence:g}"
                    left_out.append(Problem(key, Reason.FILTERED, f"confidence {confidence:.3f}", setting=setting))
                elif wanted[row]:
                    versions.append(utterance._replace(id=key, text=labels[row]["text"], model_labelled=True))
                for each in versions:
                    file.write(json.dumps(as_row(each, each.audio.duration), ensure_ascii=False) + "\n")
        if len(left_out) == wanted.sum():
            best = max((each["confidence"] for each in labels.values()), default=0)
            raise UserError(
                f"None of the teacher's transcripts of {corpus.name} is left: the highest confidence is {best:.3f}, "
                f"and objective.min_confidence={self.min_confidence:g}. Lower that, or choose a better teacher."
            )
        return left_out
