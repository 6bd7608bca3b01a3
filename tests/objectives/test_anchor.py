"""The anchor: babble, the penalty on it, and that a run with it is still a function of its config."""

import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers

from asr_train.audio.babble import babble
from asr_train.core.batch import Batch, Row
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.objectives.anchor import Anchored
from asr_train.objectives.starting_weights import StartingWeights
from tests.support.batches import create
from tests.support.corpora import pause, speak, tone_corpus
from tests.support.harness import PlainRun, assert_identical
from tests.support.marks import exhaustive_but

NO_MASKS = {"frequency_masks": 0, "time_width": 0}
LONG_STEPS = "data.step_seconds=16"  # so that most steps have babble


def long_rows(count):
    clips = [torch.from_numpy(np.tile(speak("abcd", seed), 20)) for seed in range(count)]
    rows = [Row(Utterance("", AudioRef("")), len(clip), seed=seed) for seed, clip in enumerate(clips)]
    return Batch.of(clips, rows)


def anchored(model):
    return Anchored(model, StartingWeights(model, model.weights()), 1.0, ranks=None)


def test_babble_has_the_clips_sounds_without_its_pauses():
    clip = np.concatenate([pause(2), speak("aaaaaaaa"), pause(2)])
    for seed in range(20):
        made = babble(clip, 32_000, bool(seed % 2), seed)
        speech = made[3200:-3200]
        assert len(speech) == 32_000
        assert speech.reshape(10, -1).std(1).min() > 0.3 * speak("a").std()
        hertz = np.abs(np.fft.rfft(speech)).argmax() / 2
        assert 0.6 * 400 < hertz < 1.25 * 400
        assert np.array_equal(made, babble(clip, 32_000, bool(seed % 2), seed))


@pytest.mark.parametrize("clip", [np.zeros(1), np.zeros(16_000), np.ones(5)])
def test_any_clip_gives_finite_babble(clip):
    assert np.isfinite(babble(clip.astype(np.float32), 8000, False, 0)).all()


def test_a_step_has_the_same_babble_however_it_is_divided(hub):
    objective = anchored(create("whisper", hub / "whisper", language="en"))
    batch = long_rows(10)

    def made(batches):
        added = objective.micro_batches(batches)[: -len(batches)]
        clips = [(row, each.waveforms[place]) for each in added for place, row in enumerate(each.rows) if row.weight]
        return {row.seed: (row.utterance.language, samples[: row.samples].tolist()) for row, samples in clips}

    whole = made([batch])
    assert 6 <= len(whole) <= 10
    assert made([batch.select([place]) for place in range(10)]) == whole
    assert len({language for language, _ in whole.values()}) > 1


def test_the_penalty_is_the_divergence_from_stock_transformers(hub):
    model = create("whisper", hub / "whisper", language="en", window="full", specaugment=NO_MASKS)
    objective = anchored(model)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight) * weight.requires_grad
    batch = objective.micro_batches([long_rows(3)])[0]
    (prepared,) = objective.prepare(lambda: nullcontext(torch.no_grad()(lambda run, rows: run(model, rows))), [batch])
    terms = objective.losses(model, batch, prepared)

    start = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(hub / "whisper")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(hub / "whisper")
    expected = []
    for row, samples in zip(prepared.rows, batch.waveforms, strict=True):
        features = extractor(samples.numpy(), sampling_rate=16_000, return_tensors="pt").input_features
        tokens = torch.tensor([[*model.prefixes.of(row.utterance), *row.tokens]])
        before, now = (each(features, decoder_input_ids=tokens).logits.softmax(2) for each in (start, model.whisper))
        expected.append((before * (before / now).log()).sum().item())
    assert min(expected) > 0.01
    assert terms["anchor"].sums.tolist() == pytest.approx(expected, rel=1e-2)
    assert not terms["attention"].sums.any()
    assert not objective.counts(model, batch, prepared)["attention"].any()


@pytest.mark.parametrize("name", ["parakeet_ctc", "moonshine", "qwen3_asr"])
def test_it_starts_at_nothing_and_holds_ctc_and_decoders(tmp_path, general_run, name):
    settings = (LONG_STEPS, "optim.lr=3e-3", "train.max_steps=10")
    drifts = []
    for weight in (1e-6, 30):
        run = general_run(tmp_path / str(weight), name, *settings, f"objective.anchor_weight={weight}").train()
        first, *later = run.column("loss_anchor")
        assert first == pytest.approx(0, abs=1e-6)
        drifts.append(sum(later))
    assert 0 < drifts[1] < 0.7 * drifts[0]


def test_a_stopped_run_resumes_bit_for_bit_and_needs_its_start(tmp_path, new_run, hub):
    source = shutil.copytree(hub / "whisper", tmp_path / "source")
    settings = (LONG_STEPS, f"model.pretrained={source}", "objective.anchor_weight=auto", "train.max_steps=5")
    unbroken = new_run(tmp_path / "unbroken", "whisper", *settings).train()
    run = unbroken.again(tmp_path / "run").train("train.max_minutes=1e-9")
    assert run.steps() == [1]
    source.rename(tmp_path / "away")
    run.attempt().refused("objective.anchor_weight", "starting weights")
    (tmp_path / "away").rename(source)
    assert_identical(run.train(), unbroken)
    assert max(run.column("loss_anchor")) > 0


@pytest.mark.parametrize("name", exhaustive_but(["whisper", "parakeet_ctc", "sew"], "whisper"))
@pytest.mark.slow
def test_any_split_and_engine_gives_the_same_run(tmp_path, new_run, general_run, name):
    settings = (LONG_STEPS, "objective.anchor_weight=3")
    data = tone_corpus(tmp_path / "data", 60)
    create_run = new_run if name == "whisper" else general_run
    alone = create_run(tmp_path / "alone", name, *settings, data=data)
    run = alone.again(tmp_path / "run", "train.accum_grad=5", "activation_checkpointing=true")
    for steps, engine in ((2, "deepspeed=zero3"), (4, "fsdp=full"), (6, "fsdp=none"), (8, "deepspeed=zero2")):
        run.train(engine, f"train.max_steps={steps}", processes=2)
    alone.train("train.max_steps=8")
    assert max(alone.column("loss_anchor")) > 0
    for key in ("loss", "loss_anchor", "grad_norm"):
        assert run.column(key) == pytest.approx(alone.column(key), rel=2e-3, abs=1e-5)


def test_random_weights_are_no_anchor(tmp_path, train_set):
    PlainRun(tmp_path, train_set, "objective.anchor_weight=1").attempt().refused("objective.anchor_weight", "random")


def test_a_transducer_has_no_predictions_to_hold(tmp_path, general_run):
    run = general_run(tmp_path, "parakeet_tdt", "objective.anchor_weight=1", "train.max_steps=1")
    run.attempt().refused("objective.anchor_weight", "decoder or of CTC")
