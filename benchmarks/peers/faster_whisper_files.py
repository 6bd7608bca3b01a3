"""Transcribes English with faster-whisper, greedily and in float32. Rows that have a text are scored with jiwer."""

import argparse
import json
import os
from pathlib import Path

import jiwer
import soundfile
import soxr
from faster_whisper import BatchedInferencePipeline, WhisperModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder for CTranslate2")
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--batched", action="store_true", help="cut at pauses, and decode eight windows at a time")
    parser.add_argument("--score", action="store_true")
    options = parser.parse_args()
    threads = int(os.environ.get("OMP_NUM_THREADS", 0))
    model = WhisperModel(options.model, "cpu", compute_type="float32", cpu_threads=threads)
    search = {"language": "en", "beam_size": 1, "temperature": 0, "condition_on_previous_text": False}
    runner = BatchedInferencePipeline(model) if options.batched else model
    rows = [json.loads(line) for line in options.manifest.read_text().splitlines()]
    heard = []
    for row in rows:
        samples, rate = soundfile.read(row["audio"], dtype="float32")
        is_long = len(samples) > 30 * rate
        segments, _ = runner.transcribe(soxr.resample(samples, rate, 16_000), without_timestamps=not is_long, **search)
        heard.append("".join(segment.text for segment in segments))
        print(heard[-1])
    if options.score:
        print(jiwer.wer([row["text"] for row in rows], heard))


if __name__ == "__main__":
    main()
