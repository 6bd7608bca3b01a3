"""The loader's threads, workers and cache change no result, and a batch's inputs belong to its rows."""

import os
from dataclasses import dataclass, replace

import pytest
import soundfile
import torch

from asr_train.audio.augment import AugmentConfig, Augmenter
from asr_train.core.batch import Batch, Row
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.loading.loader import loading
from asr_train.data.sampling.requests import ClipRequest, MicroBatchSpec, StepRequest
from tests.support.corpora import read_rows
from tests.support.harness import Job, Run, assert_identical


def clips_of(manifest):
    clips = []
    for seed, each in enumerate(read_rows(manifest)):
        path = str(manifest.parent / each["audio"])
        clips.append(ClipRequest(Row(Utterance(each["id"], AudioRef(path)), soundfile.info(path).frames, seed=seed)))
    return clips


def load_step(clips, **options):
    with loading([StepRequest([MicroBatchSpec(clips)])], **options) as steps:
        return next(steps)


@dataclass(frozen=True)
class Scaled:
    """A featuriser that also says where and for which row it ran."""

    factor: float

    def __call__(self, samples, row):
        values = self.factor * torch.from_numpy(samples)
        return {"values": values, "id": row.utterance.id, "process": os.getpid(), "threads": torch.get_num_threads()}


def assert_inputs_are_of_the_rows(batch, factor):
    inputs = batch.inputs_for(Scaled(factor))
    for each, row, waveform in zip(inputs, batch.rows, batch.waveforms, strict=True):
        assert each["id"] == row.utterance.id
        assert torch.equal(each["values"], factor * waveform[: row.samples])
    return {each["process"] for each in inputs}


@pytest.fixture(scope="module")
def from_a_worker(train_set):
    augmenter = Augmenter(AugmentConfig(gain_db=6))
    return load_step(clips_of(train_set)[:5], workers=1, augmenter=augmenter, featuriser=Scaled(2)).batches[0]


def test_a_worker_makes_the_inputs_from_the_augmented_audio_and_they_follow_their_rows(from_a_worker):
    batch = from_a_worker
    for each in (batch, batch.select([3, 0]), *batch.halves(), batch.as_views(2), batch.to(torch.device("cpu"))):
        assert os.getpid() not in assert_inputs_are_of_the_rows(each, 2)


def test_inputs_are_made_anew_for_another_model_and_for_changed_rows(from_a_worker):
    batch = from_a_worker
    shorter = replace(batch, rows=tuple(replace(row, samples=100) for row in batch.rows))
    doubled = replace(batch, rows=batch.rows * 2, waveforms=batch.waveforms.repeat(2, 1))
    assert assert_inputs_are_of_the_rows(batch, 3) == {os.getpid()}
    for each in (shorter, shorter.select([1]), doubled.select([7]), Batch.of([], [])):
        assert assert_inputs_are_of_the_rows(each, 2) == {os.getpid()}


def test_inputs_from_a_worker_hold_no_file_descriptors(from_a_worker):
    assert not any(each["values"].is_shared() for each in from_a_worker.inputs_for(Scaled(2)))


def test_keeping_audio_in_memory_changes_nothing(tmp_path, train_set):
    plain = Run(tmp_path / "plain", train_set, "train.max_steps=24", "data.augment.gain_db=6").train()
    assert_identical(plain.again(tmp_path / "kept").train("data.keep_audio_mb=1.5"), plain)


def read_with_threads(manifest):
    clips = clips_of(manifest)
    clips[3] = ClipRequest(replace(clips[3].row, samples=0))
    found = []
    for threads in (1, 4):
        torch.set_num_threads(threads)
        found.append(load_step(clips, featuriser=Scaled(2)))
        assert torch.get_num_threads() == threads
    assert [problem.id for problem in found[1].skipped] == [clips[3].row.utterance.id]
    assert found[0].ids == found[1].ids
    assert torch.equal(found[0].batches[0].waveforms, found[1].batches[0].waveforms)
    assert {each["threads"] for each in found[1].batches[0].inputs.values} == {1}, "as in a worker"


def test_reading_in_threads_changes_nothing(train_set):
    Job(read_with_threads, train_set).wait().succeeded()


def train_saying_where_features_are_made(settings):
    from asr_train.cli.main import train_main
    from asr_train.models.families.general.features import ClipFeaturiser

    featurise = ClipFeaturiser.__call__
    main = os.getpid()

    def saying(self, samples, row):
        if row.utterance.id and os.getpid() == main:  # probes have no ID
            print("Features on the training thread", flush=True)
        return featurise(self, samples, row)

    ClipFeaturiser.__call__ = saying
    train_main(settings)


@pytest.mark.slow
def test_a_pretrained_models_features_are_made_in_the_workers_and_change_nothing(tmp_path, general_run):
    plain = general_run(tmp_path / "plain", "qwen3_asr", "train.max_steps=2")
    with_workers = plain.again(tmp_path / "workers", "data.num_workers=1")
    for run in (plain, with_workers):
        outcome = run.attempt(entry=train_saying_where_features_are_made).succeeded()
        assert ("Features on the training thread" in outcome.out) == (run is plain)
    assert_identical(with_workers, plain)
