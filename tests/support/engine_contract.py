"""What every engine must do, checked on each rank against a plain PyTorch loop over whole batches."""

import copy
import math
import os
from dataclasses import asdict
from pathlib import Path

import torch
from accelerate.state import AcceleratorState

from asr_train.checkpoint.states import restore_states
from asr_train.checkpoint.writer import CheckpointWriter, RunRecord
from asr_train.engine.choose import create_engine
from asr_train.engine.config import EngineSetup
from asr_train.engine.precision import DTYPES, choose_precision
from asr_train.engine.process import configured_kernels
from asr_train.engine.ranks import Ranks, close_process_group
from asr_train.engine.states import OptimizerTensors, WeightTensors
from asr_train.models.store.folder import load_weights
from asr_train.models.store.metadata import ModelMetadata
from asr_train.models.store.weights import read_safetensors
from asr_train.training.progress import ValidationScores
from tests.support.batches import (
    TOKENIZER,
    batch_of,
    ctc_scores,
    distance,
    plain_loss,
    plain_optimizer,
    supervised_gradient,
)
from tests.support.faulty import Faulty
from tests.support.harness import SMALL, compose_config, tensors

TEXTS = ["a", "bcd abc dab", "cd", "dd ab", "abc", "b", "ca db"]

CLIP, LR = 0.5, 1e-3

TOLERANCES = {"fp32": 1e-4, "bf16": 8e-2, "fp16": 1.5e-2}


def wholes(engine, wanted):
    """Of (name, optimizer state or None), on every rank, put together without the engine's own exchange."""
    own = [engine.part(name, state).detach().cpu() for name, state in wanted]
    flats = [
        torch.full((engine.shapes[name].numel(),), torch.nan, dtype=part.dtype)
        for (name, _), part in zip(wanted, own, strict=True)
    ]
    # As arrays and all at once, since tensors are slow to pickle. A double holds every type's values.
    sent = [(engine.span(name), part.double().numpy()) for (name, _), part in zip(wanted, own, strict=True)]
    for parts in engine.ranks.gather(sent):
        for flat, (span, part) in zip(flats, parts, strict=True):
            flat[span.start : span.stop] = torch.from_numpy(part)
    return [flat.view(engine.shapes[name]) for (name, _), flat in zip(wanted, flats, strict=True)]


def check(settings, folder):
    hybrid = ["model.decoder_layers=1", "model.ctc_weight=0.3", "model.dropout=0", "tf32=false"]
    config = compose_config([*SMALL, *hybrid, *settings])
    with configured_kernels(config):
        _check(config, folder)


def _check(config, folder):
    ranks = Ranks(config.device == "cpu", config.is_sharding)
    precision = choose_precision(config, ranks.device)
    tolerance = TOLERANCES["bf16" if "bf16" in (config.weights_dtype, config.frozen_dtype) else precision]

    def new_model():
        torch.manual_seed(0)
        model = Faulty(config.model, TOKENIZER)
        model.decoder.output.weight = model.decoder.embedding.weight
        model.encoder.layers[0].attention.requires_grad_(False)
        return model

    def new_engine(model):
        AcceleratorState._reset_state()
        return create_engine(model, EngineSetup(config, precision, CLIP, 2), ranks)

    def step(engine, number):
        """Micro-batches of unequal size; on several ranks, one of them is a filler."""
        parts = [TEXTS[:4], TEXTS[4:]] if ranks.count == 1 else [TEXTS[:1], TEXTS[1:5], TEXTS[5:], [], [], []]
        own = [batch_of(texts, number) for texts in parts[2 * ranks.rank :][:2]]
        return supervised_gradient(engine, own).over(engine.ranks).total(), engine.update(LR)

    def state_of(engine):
        wanted = {name: (name, None) for name in engine.shapes}
        wanted |= {f"{name}.{each}": (name, each) for name in engine.trainable for each in ("exp_avg", "exp_avg_sq")}
        return dict(zip(wanted, wholes(engine, list(wanted.values())), strict=True))

    reference, engine = new_model(), new_engine(new_model())
    optimizer, start = plain_optimizer(reference, LR), copy.deepcopy(dict(reference.named_parameters()))
    trained = {name: weight for name, weight in reference.named_parameters() if weight.requires_grad}
    masters = [(name, None) for name in trained]
    assert all(map(torch.equal, wholes(engine, masters), map(start.get, trained))), "masters start exact"
    computed = []
    engine.model.ctc.register_forward_hook(lambda _module, _inputs, output: computed.append(output.dtype))

    # The gradient, its norm and clipping. AdamW's first moment is a running mean of the clipped gradients.
    for number in (1, 2):
        expected = plain_loss(reference, batch_of(TEXTS))
        expected.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), CLIP).item()
        optimizer.step()
        optimizer.zero_grad()
        loss, update = step(engine, number)
        assert norm > CLIP
        assert math.isclose(loss, expected.item(), rel_tol=tolerance)
        assert math.isclose(update.grad_norm, norm, rel_tol=tolerance)
        assert (update.loss_scale is not None) == (precision == "fp16")
        moments = [optimizer.state[weight]["exp_avg"] for weight in trained.values()]
        assert distance(wholes(engine, [(name, "exp_avg") for name in trained]), moments) < 2 * tolerance
    assert set(computed) == {DTYPES[precision]}
    moved = [now - start[name] for name, now in zip(trained, wholes(engine, masters), strict=True)]
    assert distance(moved, [trained[name] - start[name] for name in trained]) < max(0.05, 5 * tolerance)

    # A step that is not finite on one rank changes nothing on any.
    before = state_of(engine)
    for kind in ("nan", "inf"):
        os.environ["FAULT"] = f"{kind}:3:{ranks.count - 1 if ranks.count < 3 else 1}"
        assert not step(engine, 3)[1].applied
        torch.testing.assert_close(state_of(engine), before, rtol=0, atol=0)

    # Evaluation, with a different number of batches on each rank.
    load_weights(reference, {name: before[name] for name in engine.shapes}, Path())
    with engine.evaluating() as forward, torch.no_grad():
        for text in TEXTS[: 1 + 2 * ranks.rank]:
            scores, _ = forward(lambda model, batch: ctc_scores(model, batch), batch_of([text]))
            assert scores.dtype == torch.float32
            assert distance([scores], [ctc_scores(reference.eval(), batch_of([text]))[0]]) < tolerance

    # Save and restore.
    def states_of(engine):
        return {"optimizer": engine.optimizer} | ({"loss_scale": engine.scaler} if engine.scaler else {})

    record = RunRecord(Path(folder), "", engine.model, ModelMetadata(asdict(config.model)), {})
    saved = {"model": WeightTensors(engine, ()), "optimizer": OptimizerTensors(engine)}
    writer = CheckpointWriter(
        record, config.checkpoint, ranks, saved, states_of(engine) | {"scores": ValidationScores()}
    )
    writer.save(3)
    writer.drain()
    ranks.barrier()
    checkpoint = Path(folder, "checkpoints", "step-000000003")
    torch.testing.assert_close(
        tensors(checkpoint / "model") | tensors(checkpoint / "optimizer"), before, rtol=0, atol=0
    )
    held = sum(map(torch.numel, writer.snapshots["optimizer"].tensors.values()))
    assert held <= 1.2 * 2 * sum(map(torch.numel, trained.values())) / ranks.count
    model = new_model()
    load_weights(model, read_safetensors(checkpoint / "model"), checkpoint)
    restored = new_engine(model)
    OptimizerTensors(restored).restore(read_safetensors(checkpoint / "optimizer"))
    restore_states(checkpoint, states_of(restored))
    outcomes = step(engine, 4), step(restored, 4)
    assert outcomes[0][1].applied
    exact = 0 if config.device == "cpu" else 1e-3
    torch.testing.assert_close(state_of(restored), state_of(engine), rtol=exact, atol=exact)
    ranks.barrier()
    close_process_group()
