"""The loader's threads and cache change no result."""

from dataclasses import replace

import soundfile
import torch

from asr_train.core.batch import Row
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.loading.loader import loading
from asr_train.data.sampling.requests import ClipRequest, MicroBatchSpec, StepRequest
from tests.support.corpora import read_rows
from tests.support.harness import Job, Run, assert_identical


def test_keeping_audio_in_memory_changes_nothing(tmp_path, train_set):
    plain = Run(tmp_path / "plain", train_set, "train.max_steps=24", "data.augment.gain_db=6").train()
    assert_identical(plain.again(tmp_path / "kept").train("data.keep_audio_mb=1.5"), plain)


def read_with_threads(manifest):
    rows = [
        (Row(Utterance(each["id"], AudioRef(str(manifest.parent / each["audio"]))), 0), 1.0)
        for each in read_rows(manifest)
    ]
    rows = [
        ClipRequest(replace(row, samples=soundfile.info(row.utterance.audio.path).frames * (n != 3)), speed)
        for n, (row, speed) in enumerate(rows)
    ]
    found = []
    for threads in (1, 4):
        torch.set_num_threads(threads)
        with loading([StepRequest([MicroBatchSpec(rows)])]) as steps:
            found.append(next(steps))
    assert [problem.id for problem in found[1].skipped] == [rows[3][0].utterance.id]
    assert found[0].ids == found[1].ids
    assert torch.equal(found[0].batches[0].waveforms, found[1].batches[0].waveforms)


def test_reading_in_threads_changes_nothing(train_set):
    Job(read_with_threads, train_set).wait().succeeded()
