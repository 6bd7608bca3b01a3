"""Has a teacher transcribe training data, once, and makes of that a corpus that holds its transcripts."""

import json
import shutil
import tempfile
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from asr_train.core.errors import UserError
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import SAMPLE_RATE, Problem, Reason, Utterance
from asr_train.data.corpus import Corpus, untranscribed
from asr_train.data.formats.native import as_row
from asr_train.data.formats.source import ReadOptions
from asr_train.data.index.cache import open_index
from asr_train.data.index.table import Index
from asr_train.data.loading.evaluation import Batching
from asr_train.engine.row_pass import RowPass
from asr_train.inference.corpus import transcribe_corpus
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcript import Transcript
from asr_train.models.contract import Forward
from asr_train.objectives.builder import RunContext
from asr_train.storage.files import JsonRow, cache_folder, finite, read_rows
from asr_train.storage.run_files import LABELS
from asr_train.storage.writing import new_file

FINGERPRINT_KEY = "model_labelled"  # under which a checkpoint records the labelled corpora
ID_SUFFIX = "#teacher"  # of the teacher's version of a row that has a transcript already


@dataclass(frozen=True)
class Labeller:
    """Transcripts are stored twice: in the cache, for other runs, and in the run, so that it resumes anywhere."""

    run: RunContext
    name: str
    key: int  # of all that decides the teacher's transcripts, but for the precision
    transcriber: Transcriber
    forward: Forward
    min_confidence: float

    def label(self, corpora: list[Corpus], transcribed_too: bool) -> list[Corpus]:
        """Gives the rows without a transcript the teacher's. With `transcribed_too`, the others are there twice."""
        return [self._label_corpus(corpus, place, transcribed_too) for place, corpus in enumerate(corpora)]

    def _label_corpus(self, corpus: Corpus, place: int, transcribed_too: bool) -> Corpus:
        run = self.run
        ranks = run.ranks
        wanted = _wanted_rows(corpus, transcribed_too)
        if not wanted.any():
            return corpus
        key = f"{derive_seed(self.key, corpus.index.meta['fingerprint']):016x}"
        cache = cache_folder(run.data.cache_dir)
        shared_store = cache / f"transcripts-{key}-{run.setup.frozen_form}.jsonl"
        own_store = ranks.on_main(partial(self._resumed_store, corpus, place)) or run.folder / LABELS / f"{key}.jsonl"
        to_label = replace(corpus, chosen=wanted)
        row_pass = RowPass(ranks, run.data.workers(ranks.device.type == "cuda"), run.retry_policy)
        transcribe = partial(self._transcribe, to_label)
        labels = row_pass.run(to_label, "teacher's transcript", [shared_store, own_store], transcribe)
        kind = "all" if transcribed_too else "filled"
        manifest = own_store.with_suffix(f".{kind}.manifest.jsonl")
        left_out: list[Problem] = []
        with ranks.main_first():
            if ranks.is_main:
                left_out = self._write_manifest(corpus, wanted, labels, manifest)
            index = self._open(manifest, corpus, cache)
        run.measured.apply(manifest.stem, index)
        return replace(corpus, index=index, chosen=np.ones(len(index), bool), filtered=ranks.from_main(left_out))

    def _resumed_store(self, corpus: Corpus, place: int) -> Path | None:
        """The store with a resumed run's transcripts of a corpus, which is known by its rows and not by its name.

        One in another run's folder is copied into this one's.
        """
        if self.run.resumed_from is None:
            return None
        files = sorted((self.run.resumed_from / LABELS).glob("*.jsonl"))
        stores = [file for file in files if file.suffixes == [".jsonl"] and _has_rows_of(file, corpus.index)]
        if len(stores) > 1:  # corpora may share their IDs, and a start that failed may have had another teacher
            recorded = self.run.fingerprint[f"{FINGERPRINT_KEY}[{place}]"]["transcripts"]
            stores = [store for store in stores if recorded in self._transcript_hashes(store, corpus)]
        if not stores:
            return None
        own = self.run.folder / LABELS / stores[0].name
        if not (own.exists() and own.samefile(stores[0])):
            own.parent.mkdir(exist_ok=True)
            with new_file(own) as staged:
                shutil.copyfile(stores[0], staged)
        return own

    def _transcript_hashes(self, store: Path, corpus: Corpus) -> list[str]:
        """The fingerprints of the transcripts that a corpus gets from a store, in either way of labelling."""
        labels = {each["row"]: each for each in read_rows(store)}
        hashes = []
        for transcribed_too in (False, True):
            with tempfile.TemporaryDirectory() as scratch, suppress(UserError):  # no transcript may be left
                manifest = Path(scratch, "manifest.jsonl")
                self._write_manifest(corpus, _wanted_rows(corpus, transcribed_too), labels, manifest)
                hashes.append(self._open(manifest, corpus, Path(scratch)).meta["fingerprint"]["transcripts"])
        return hashes

    def _open(self, manifest: Path, corpus: Corpus, cache: Path) -> Index:
        is_remote = corpus.index.meta["is_remote"]
        options = ReadOptions("asr_train", allow_commands=self.run.data.allow_commands, allow_remote=is_remote)
        return open_index(str(manifest), options, cache)

    def _transcribe(
        self, corpus: Corpus, batching: Batching, needed: np.ndarray
    ) -> Generator[dict[int, JsonRow], None, None]:
        with closing(transcribe_corpus(corpus, self.transcriber, self.forward, batching, needed)) as batches:
            for batch in batches:
                yield {row: self._stored_row(corpus, row, transcript) for row, transcript in batch.transcripts.items()}

    def _stored_row(self, corpus: Corpus, row: int, transcript: Transcript) -> JsonRow:
        return {
            "id": corpus.index.as_given(row).id,
            "text": transcript.text,
            "confidence": finite(transcript.confidence) or 0.0,
            "model_labelled": True,
            "teacher": self.name,
        }

    def _write_manifest(
        self, corpus: Corpus, wanted: np.ndarray, labels: dict[int, JsonRow], manifest: Path
    ) -> list[Problem]:
        """Writes the labelled corpus, and returns the wanted rows that got no transcript."""
        left_out = []
        with new_file(manifest) as staged, staged.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for row in corpus.rows.tolist():
                # Under the IDs as they were given, the new index finds the rows that are listed twice again.
                utterance = corpus.index[row]._replace(id=corpus.index.as_given(row).id)
                if utterance.text is not None or not wanted[row]:
                    file.write(_manifest_line(utterance))
                if not wanted[row]:
                    continue
                new_id = utterance.id
                if utterance.text is not None:
                    new_id += ID_SUFFIX
                problem = self._problem(new_id, labels.get(row))
                if problem:
                    left_out.append(problem._replace(seconds=int(corpus.index.samples[row]) / SAMPLE_RATE))
                else:
                    labelled = utterance._replace(id=new_id, text=labels[row]["text"], model_labelled=True)
                    file.write(_manifest_line(labelled))
        if len(left_out) == wanted.sum():
            best = max((each["confidence"] for each in labels.values()), default=0)
            raise UserError(
                f"None of the teacher's transcripts of {corpus.name} is left: the highest confidence is {best:.3f}, "
                f"and objective.min_confidence={self.min_confidence:g}. Lower that, or choose a better teacher."
            )
        return left_out

    def _problem(self, utterance_id: str, label: JsonRow | None) -> Problem | None:
        if label is None:
            return Problem(utterance_id, Reason.UNREADABLE_FOR_TEACHER)
        if label["confidence"] < self.min_confidence:
            setting = f"objective.min_confidence={self.min_confidence:g}"
            return Problem(utterance_id, Reason.FILTERED, f"confidence {label['confidence']:.3f}", setting=setting)
        return None


def _wanted_rows(corpus: Corpus, transcribed_too: bool) -> np.ndarray:
    """The mask of the index's rows that the teacher transcribes."""
    return (untranscribed(corpus.index) | transcribed_too) & corpus.chosen & (corpus.index.samples > 0)


def _has_rows_of(store: Path, index: Index) -> bool:
    ids = {each["row"]: each["id"] for each in read_rows(store)}
    return bool(ids) and all(row < len(index) and index.as_given(row).id == each for row, each in ids.items())


def _manifest_line(utterance: Utterance) -> str:
    return json.dumps(as_row(utterance, utterance.audio.duration), ensure_ascii=False) + "\n"
