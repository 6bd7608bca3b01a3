"""Reads one epoch of the same files with asr_train and with each format's own library, and prints the speeds.

python benchmarks/packed_data.py DATA OUT

DATA is any corpus of 16 kHz audio. OUT gets it as FLAC in Parquet and in Shar. Every reader decodes all audio on one
thread. asr_train also shuffles the clips, sorts them into steps and pads them; the others read them in stored order.
`datasets` decodes with torchcodec, which must be installed, with FFmpeg.
"""

import argparse
import io
import json
import statistics
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import datasets
import lhotse
import pyarrow.parquet as pq
import soundfile
import torch

from asr_train.audio.augment import AugmentConfig
from asr_train.audio.reading import load
from asr_train.cli.process import keep_freed_memory
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.config import DataConfig
from asr_train.data.corpus import whole_corpus
from asr_train.data.formats import read_utterances
from asr_train.data.formats.source import ReadOptions
from asr_train.data.index.cache import open_index
from asr_train.data.loading.loader import loading
from asr_train.data.sampling.requests import Topology
from asr_train.data.sampling.sampler import Position, Sampler
from asr_train.data.targets import TextEncoder
from asr_train.models.contract import Origin
from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.models.families.creating import create_model
from asr_train.storage import block_cache
from asr_train.text.normalise import Normaliser
from asr_train.text.tokenizers import CharacterTokenizer

Reader = Callable[[], int]  # reads an epoch, and returns its number of samples
ROUNDS, SHARD_SIZE = 9, 200


def write(data: str, out: Path, copies: int = 1) -> None:
    """As FLAC files with a manifest, as Shar and as Parquet."""
    for name in ("clips", "shar", "parquet"):
        (out / name).mkdir(parents=True)
    cuts = []
    for each in read_utterances(data, ReadOptions()):
        soundfile.write(encoded := io.BytesIO(), load(each.audio).clip(-1, 1), SAMPLE_RATE, format="FLAC")
        for path in (out / "clips" / f"{copy}-{each.id}.flac" for copy in range(copies)):
            path.write_bytes(encoded.getvalue())
            cuts.append(cut := lhotse.Recording.from_file(path).to_cut())
            cut.supervisions = [lhotse.SupervisionSegment(path.stem, cut.recording_id, 0, cut.duration, text=each.text)]
    cuts.sort(key=lambda cut: cut.id)
    rows = [{"audio": f"{cut.id}.flac", "duration": cut.duration, "text": cut.supervisions[0].text} for cut in cuts]
    (out / "clips" / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    lhotse.CutSet.from_cuts(cuts).to_shar(out / "shar", {"recording": "flac"}, shard_size=SHARD_SIZE)
    for start in range(0, len(rows), SHARD_SIZE):
        held = [
            {"audio": {"bytes": (out / "clips" / row["audio"]).read_bytes(), "path": row["audio"]}, "text": row["text"]}
            for row in rows[start : start + SHARD_SIZE]
        ]
        table = datasets.Dataset.from_list(held).cast_column("audio", datasets.Audio(decode=False)).data.table
        # As most on the Hub are written.
        pq.write_table(table, out / "parquet" / f"{start:09d}.parquet", row_group_size=100, compression="snappy")


def ours(path: Path) -> Reader:
    corpus = whole_corpus(path.name, open_index(str(path), ReadOptions(), path.parent))
    tokenizer = CharacterTokenizer(sorted({letter for each in corpus.index for letter in each.text or ""}))
    model, config = create_model(ConformerConfig(), tokenizer, Origin()), DataConfig(augment=AugmentConfig([1.0]))
    sampler = Sampler([corpus], config, 0, TextEncoder(Normaliser(), tokenizer), model)

    def epoch() -> int:
        block_cache.leave()
        with loading(islice(sampler.requests(Position(), Topology()), len(sampler.plan(0)))) as steps:
            return sum(row.samples for step in steps for batch in step.batches for row in batch.rows)

    return epoch


def streaming(path: Path) -> Reader:
    rows = datasets.load_dataset("parquet", data_files=f"{path}/*.parquet", split="train", streaming=True)
    rows = rows.cast_column("audio", datasets.Audio())
    return lambda: sum(row["audio"].get_all_samples().data.shape[1] for row in rows)


def streaming_bytes(path: Path) -> Reader:
    rows = datasets.load_dataset("parquet", data_files=f"{path}/*.parquet", split="train", streaming=True)
    return lambda: sum(len(soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="float32")[0]) for row in rows)


def from_shar(path: Path) -> Reader:
    return lambda: sum(cut.load_audio().shape[1] for cut in lhotse.CutSet.from_shar(in_dir=path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()  # as training does; it serves all the readers
    if not options.out.exists():
        write(options.data, options.out)
    parquet, shar = options.out / "parquet", options.out / "shar"
    readers = {"asr_train, Parquet": ours(parquet), "datasets, Parquet": streaming(parquet)}
    readers |= {"datasets with soundfile, Parquet": streaming_bytes(parquet)}
    readers |= {"asr_train, Shar": ours(shar), "Lhotse, Shar": from_shar(shar)}
    speeds: dict[str, list[float]] = {name: [] for name in readers}
    for name, epoch in [*readers.items()] * ROUNDS:
        started = time.perf_counter()
        speeds[name].append(epoch() / SAMPLE_RATE / (time.perf_counter() - started))
    for name, each in speeds.items():
        print(f"{name}: {statistics.median(each):,.0f} audio s/s ({min(each):,.0f} to {max(each):,.0f})")


if __name__ == "__main__":
    main()
