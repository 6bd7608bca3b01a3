"""For a model of 100 M parameters under each engine: how long a save stops training, and each rank's peak memory.

python benchmarks/save_and_memory.py [--processes 2] [ENGINE ...]
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import torch
from ranks import start_ranks

from asr_train.checkpoint.writer import CheckpointWriter, RunRecord
from asr_train.cli.process import keep_freed_memory, return_freed_memory
from asr_train.config.job import Command, training_job
from asr_train.core.batch import FILLER, Batch, Row
from asr_train.engine.choose import create_engine
from asr_train.engine.config import EngineSetup
from asr_train.engine.launch import wants_cpu
from asr_train.engine.memory import peak_bytes
from asr_train.engine.ranks import Ranks, close_process_group
from asr_train.engine.states import OptimizerTensors, WeightTensors
from asr_train.models.deferred import deferring
from asr_train.models.families.conformer import Conformer
from asr_train.models.store.metadata import ModelMetadata
from asr_train.objectives.contract import Supervised
from asr_train.text.tokenizers import CharacterTokenizer
from asr_train.training.progress import ValidationScores
from asr_train.training.step import accumulate, prepare_step

ENGINES = {"one": [], "ddp": [], "fsdp": ["fsdp=full"]} | {f"zero{n}": [f"deepspeed=zero{n}"] for n in range(4)}
SAVES = 4


def measure(name: str, folder: Path) -> None:
    config = training_job(
        Command(
            [
                "model=conformer_large",
                "model.deep_subsampling=false",
                "model.separable_subsampling=true",
                "model.subsampling_channels=256",
                "model.layers=12",
                "optim=adamw",
                "checkpoint.keep_nbest_models=1",
                *ENGINES[name],
                "resume=never",
            ]
        )
    ).config
    (return_freed_memory if config.is_sharding else keep_freed_memory)()
    ranks = Ranks(wants_cpu(config), needs_group=bool(ENGINES[name]))
    torch.manual_seed(0)
    with deferring():
        model = Conformer(config.model, CharacterTokenizer("abcdefghijklmnopqrstuvwxyz "))
    size = sum(map(torch.numel, model.parameters()))
    engine = create_engine(model, EngineSetup(config, "fp32", 5.0, 1), ranks)
    batch = Batch.of([torch.randn(32_000) / 10], [Row(FILLER.utterance, 32_000, range(20))])
    for _ in range(2):
        accumulate(engine, Supervised(), prepare_step(engine, Supervised(), [batch]))
        engine.update(1e-4)
    training = max(ranks.gather(peak_bytes(ranks.device)))
    record = RunRecord(folder, "", model, ModelMetadata(asdict(config.model)), {})
    tensors = {"model": WeightTensors(engine, ()), "optimizer": OptimizerTensors(engine)}
    writer = CheckpointWriter(record, config.checkpoint, ranks, tensors, {"scores": ValidationScores()})
    pauses, wholes = [], []
    for step in range(1, SAVES + 1):
        started = time.perf_counter()
        writer.save(step)
        ranks.barrier()
        pauses.append(time.perf_counter() - started)
        writer.drain()  # what checkpoint.background=false waits for
        ranks.barrier()
        wholes.append(time.perf_counter() - started)
    saving = max(ranks.gather(peak_bytes(ranks.device)))
    if ranks.is_main:
        pause, whole = statistics.median(pauses[1:]), statistics.median(wholes[1:])
        times = f"{pauses[0]:.2f} | {pause:.2f} | {whole:.2f} | {pause / whole:.2f}"
        peaks = f"{training / 1e9:.2f} | {saving / 1e9:.2f}"
        print(f"| {engine.name} | {ranks.count} | {size / 1e6:.0f} M | {times} | {peaks} |")
    close_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=list(ENGINES), help=", ".join(ENGINES))
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    times = "First pause (s) | Pause (s) | Blocking save (s) | Ratio"
    print(
        f"| Engine | Ranks | Size | {times} | Peak in training (GB) | With saves (GB) |\n" + "|---" * 9 + "|",
        flush=True,
    )
    for name in options.engines:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            for rank in start_ranks(1 if name == "one" else options.processes, measure, name, Path(folder)):
                rank.join()
                if rank.exitcode:
                    raise SystemExit(f"{name} failed")


if __name__ == "__main__":
    main()
