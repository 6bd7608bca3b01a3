"""Has a teacher transcribe training data, once, and makes of that a corpus that holds its transcripts."""

import json
import logging
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import compress, islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from asr_train.core.errors import UserError
from asr_train.core.files import locked
from asr_train.core.jsonl import JsonRow, finite, read_rows
from asr_train.core.problems import Problem, Reason
from asr_train.core.run_files import LABELS
from asr_train.core.seeds import derive_seed
from asr_train.core.terminal import shows_progress
from asr_train.core.writing import new_file
from asr_train.data.cache import open_index
from asr_train.data.corpus import Corpus, untranscribed
from asr_train.data.evaluation import Batching
from asr_train.data.manifests.native import as_row
from asr_train.data.manifests.source import ReadOptions
from asr_train.data.measured import Measurements
from asr_train.data.outages import Patience
from asr_train.data.requests import Topology
from asr_train.decoding.corpus import transcribe_corpus
from asr_train.decoding.transcriber import Transcriber
from asr_train.decoding.transcript import Transcript
from asr_train.engine.ranks import Ranks
from asr_train.models.contract import Forward

logger = logging.getLogger(__name__)

ID_SUFFIX = "#teacher"  # of the teacher's version of a row that has a transcript already
_BATCH_SECONDS = 120  # fixed, so that the batches, and with them the transcripts, depend on no setting
_BATCHES_A_ROUND = 8  # after each round the transcripts are on the disk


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
    patience: Patience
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
        labels = self._transcribe(replace(corpus, chosen=wanted), stores)
        manifest = stores[1].with_suffix(f".{'all' if transcribed_too else 'filled'}.manifest.jsonl")
        with self.ranks.main_first():
            left_out = self._write(corpus, wanted, labels, manifest) if self.ranks.is_main else []
            new = open_index(str(manifest), ReadOptions("asr_train", allow_commands=self.allow_commands), self.cache)
        self.measured.apply(manifest.stem, new)
        return Corpus(corpus.name, new, np.ones(len(new), bool), corpus.weight, filtered=self.ranks.from_main(left_out))

    def _transcribe(self, corpus: Corpus, stores: list[Path]) -> dict[int, JsonRow]:
        """By row of the index, on rank 0. The ranks share the work."""
        ranks = self.ranks
        labels: dict[int, JsonRow] = {}
        if ranks.is_main:
            stores[1].parent.mkdir(exist_ok=True)
            cached, own = ({each["row"]: each for each in read_rows(store)} for store in stores)
            labels = cached | own
            _append(stores[1], [each for row, each in cached.items() if row not in own and corpus.chosen[row]])
        missing = corpus.chosen.copy()
        missing[list(labels)] = False
        missing = ranks.from_main(missing)
        todo = int(missing.sum())
        logger.info("%s: %d teacher's transcripts to make, %d to reuse", corpus.name, todo, len(corpus) - todo)
        # The batches are those of an uninterrupted labelling, as a transcript may turn on the rounding in its batch.
        batching = Batching(_BATCH_SECONDS, Topology(ranks.rank, ranks.count), self.workers, patience=self.patience)
        batches = transcribe_corpus(corpus, self.transcriber, self.forward, batching, needed=missing)
        bar = tqdm(
            desc="Labelling", total=todo, unit=" utterances", disable=not (ranks.is_main and shows_progress()), delay=1
        )
        with bar, closing(batches):
            while todo and (chunk := list(islice(batches, _BATCHES_A_ROUND))):
                found = [entry for batch in chunk for entry in batch.transcripts.items()]
                made = [self._label(corpus, row, transcript) for row, transcript in found if missing[row]]
                made = [each for part in ranks.gather(made) for each in part]
                if ranks.is_main:
                    labels |= {each["row"]: each for each in made}
                    for store in stores:
                        _append(store, made)
                bar.update(len(made))
                todo -= len(made)
                if bar.disable and made and todo:
                    logger.info("%s: %d teacher's transcripts are still to make", corpus.name, todo)
        return labels

    def _label(self, corpus: Corpus, row: int, transcript: Transcript) -> JsonRow:
        heard = {"text": transcript.text, "confidence": finite(transcript.confidence) or 0.0}
        return {"row": row, "id": corpus.index[row].id, **heard, "model_labelled": True, "teacher": self.name}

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


def _append(store: Path, rows: list[JsonRow]) -> None:
    """Another run may share the store, and a killed one may have left half a line in it."""
    with locked(store.with_suffix(".lock")), store.open("a+b") as file:
        start = file.seek(max(0, file.tell() - (1 << 22)))
        file.truncate(start + file.read().rfind(b"\n") + 1)
        file.writelines(json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n" for row in rows)
