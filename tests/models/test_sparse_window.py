"""Whisper's sparse window, against the full one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from asr_train.audio.reading import load
from asr_train.core.batch import Batch, Row
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.models.families.whisper.padding import SINKS, STRETCHES, sparse_row
from tests.support.batches import batch_for, create
from tests.support.corpora import read_rows


def with_sinks(model):
    model.calibrate(torch.device("cpu"))
    return model


@torch.no_grad()
def scores(model, batch):
    logits, lengths = model.losses(replace(batch, needs_predictions=True))["attention"].predictions
    return torch.cat([row[:length] for row, length in zip(logits, lengths, strict=True)]).log_softmax(1)


def test_the_frames_stand_for_the_whole_window_once():
    draw = np.random.default_rng(0)
    for frames in [1, 1488, 1499, 1500, *draw.integers(1, 1500, 200)]:
        sinks = sorted(draw.choice(1500, SINKS, replace=False).tolist())
        places, biases = sparse_row(frames, 1500, sinks)
        assert np.exp(biases).sum() == pytest.approx(1500, rel=1e-5)
        assert len(set(places)) == len(places) <= min(frames + SINKS + STRETCHES, 1500)
        assert {*range(frames), *sinks} <= set(places[biases == 0])


def test_a_clip_does_not_depend_on_its_batch(hub):
    model = with_sinks(create("whisper", hub / "whisper", language="en"))
    batch = batch_for(model, ["a", "ab cd", "abcd abcd abc"])
    alone = torch.cat([scores(model, batch.select([place])) for place in range(3)])
    torch.testing.assert_close(scores(model, batch), alone, atol=1e-4, rtol=1e-4)


def test_a_model_that_is_decoded_without_padding_is_trained_without(hub):
    model = with_sinks(create("whisper", hub / "whisper", language="en", decoding_window="real"))
    batch = batch_for(model, ["ab"])
    assert model.encode_batch(batch).lengths == model.encode_batch(batch, for_search=True).lengths


def test_whisper_predicts_as_it_does_from_30_seconds(real_data):
    models = {
        window: create("whisper", "openai/whisper-tiny", language="en", window=window)
        for window in ("full", "sparse", "real")
    }
    with_sinks(models["sparse"])
    clips = []
    rows = []
    for row in read_rows(real_data / "general/en-dev.jsonl")[:3]:
        audio = AudioRef(str(real_data / "general" / row["audio"]))
        clips.append(torch.from_numpy(load(audio)))
        rows.append(Row(Utterance("", audio), len(clips[-1]), models["full"].tokenizer.encode(row["text"])))
    batch = Batch.of(clips, rows)
    found = {window: scores(model, batch) for window, model in models.items()}
    sparse, real = (
        F.kl_div(found[window], found["full"], reduction="batchmean", log_target=True) for window in ("sparse", "real")
    )
    assert sparse < 0.01
    assert real > 10 * sparse
    assert models["sparse"].encode_batch(batch).states.shape[1] < 500
