"""How large decoding's batches are, and what is done to a model before it decodes."""

import numpy as np
import pytest
import torch

from asr_train import api
from asr_train.data.loading.evaluation import Batching
from asr_train.engine import memory
from asr_train.inference.config import DecodingConfig
from asr_train.inference.options import DecodingOptions, ModelChoice
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcribing import open_for_decoding
from asr_train.models.deferred import assign, deferring, place
from asr_train.models.peft_adapters import merge_lora
from asr_train.training import validation
from tests.support.batches import batch_for, create, new_model

CPU = torch.device("cpu")


def test_a_batch_grows_with_the_room_and_shrinks_with_the_beam(hub):
    model = new_model(hub, "whisper")
    greedy = Transcriber(model, DecodingConfig())
    wide = Transcriber(model, DecodingConfig("attention_beam", beam=100))
    room = 1 << 20

    def seconds(transcriber, room):
        return transcriber.fitted(Batching(0.01, room=room)).seconds

    assert seconds(greedy, 0) == 0.01
    assert seconds(greedy, 2 * room) == 2 * seconds(greedy, room)
    assert seconds(wide, room) < seconds(greedy, room)
    assert seconds(greedy, 1 << 50) == 1920


def test_batch_seconds_that_the_user_gives_are_kept(hub):
    opened = open_for_decoding(ModelChoice(str(hub / "whisper")))
    transcriber = opened.transcriber({})
    assert transcriber.fitted(opened.batching(DecodingOptions(batch_seconds=7))).seconds == 7
    assert transcriber.fitted(opened.batching(DecodingOptions())).seconds > 120


@pytest.mark.parametrize(("speech_detector", "sizes"), [(True, [1] * 8), (False, [4, 4])])
@pytest.mark.parametrize("room", [0, 1 << 50])
def test_long_recordings_share_a_batch_unless_their_parts_fill_it(hub, speech_detector, sizes, room):
    model = create("whisper", hub / "whisper_timed")
    transcriber = Transcriber(model, DecodingConfig(speech_detector=speech_detector))
    batching = transcriber.fitted(Batching(4 * model.longest_clip / 16000, room=room))
    assert list(map(len, batching.of(np.full(8, 3600 * 16000), model))) == sizes


def test_a_validation_computes_its_loss_in_parts_as_small_as_trainings(tmp_path, new_run, valid_set, monkeypatch):
    rows = []
    batch_losses = validation._batch_losses

    def noted(model, encoded, batch):
        rows.append(len(batch.rows))
        return batch_losses(model, encoded, batch)

    monkeypatch.setattr(validation, "_batch_losses", noted)
    losses = []
    for seconds in (2, 1000):
        run = new_run(tmp_path / str(seconds), "whisper")
        settings = (f"data.valid={valid_set}", f"data.step_seconds={seconds}", "train.max_steps=1")
        api.train(*run.settings, *settings, "train.validate_first=true")
        losses.append((run.rows("valid")[0]["loss"], max(rows)))
        rows.clear()
    (in_parts, few), (whole, many) = losses
    assert few < many
    assert in_parts == pytest.approx(whole, rel=1e-5)


def test_the_room_depends_on_the_free_memory_only_if_that_is_scarce(monkeypatch):
    def room_with(free):
        monkeypatch.setattr(memory, "free_bytes", lambda _: free)
        return memory.decoding_room(CPU)

    assert room_with(1 << 30) == room_with(1 << 40)
    assert 25 << 20 < room_with(100 << 20) <= 50 << 20
    assert room_with(-5) == 0


@pytest.mark.parametrize("family", ["whisper", "wav2vec2", "speech_llm"])
@pytest.mark.parametrize("is_deferred", [False, True])
@torch.no_grad()
def test_merged_adapters_give_the_losses_of_separate_ones(hub, family, is_deferred):
    def adapted(defers):
        with deferring(defers):
            model = new_model(hub, family, "model.lora.rank=2")
        for name, weight in model.named_parameters():
            if ".lora_" in name:
                assign(weight, torch.linspace(-0.3, 0.5, weight.numel()).view(weight.shape).clone)
        return model

    def losses(model):
        return [term.sums for term in model.losses(batch_for(model, ["ab", "dab c"], language=["en", "en"])).values()]

    separate = adapted(False)
    merged = adapted(is_deferred)
    for name, weight in merged.named_parameters():
        assign(weight, separate.get_parameter(name).detach)
    merge_lora(merged)
    for weight in merged.parameters():
        place(weight, CPU, torch.float32)
    assert not [name for name, _ in merged.named_modules() if "lora" in name]
    torch.testing.assert_close(losses(merged), losses(separate), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(losses(merged)[0], losses(new_model(hub, family))[0], rtol=1e-4)
