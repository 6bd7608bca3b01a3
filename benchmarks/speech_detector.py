"""Measures what the speech detector removes, and what it costs in errors and in time.

python benchmarks/speech_detector.py MODEL MANIFEST... --noise FOLDER --progress FILE

Each set is decoded with and without the detector, as it is and 40 dB quieter in 16 bits. Times are CPU times, without
reading the audio. The same command goes on after an interruption.
"""

import argparse
import json
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from asr_train import api
from asr_train.audio import reading
from asr_train.audio.levels import audible
from asr_train.audio.speech import has_speech, speech_parts
from asr_train.core.utterance import SAMPLE_RATE, AudioRef
from asr_train.text.normalise import NAMED
from asr_train.text.scripts import words_of

GAINS = (0, -40)  # dB
CLIPS_A_CALL = 16
Record = dict[str, Any]


class Model(NamedTuple):
    name: str
    precision: str


@cache
def opened(model: Model, with_detector: bool) -> api.LoadedModel:
    loaded = api.load(model.name, precision=model.precision, speech_detector=with_detector)
    warm_up = np.random.default_rng(0).normal(0, 0.1, SAMPLE_RATE).astype(np.float32)
    has_speech(warm_up)
    loaded.transcribe(warm_up)
    return loaded


def timed(model: Model, with_detector: bool, clips: list[np.ndarray]) -> tuple[list[str], float]:
    loaded = opened(model, with_detector)
    started = time.process_time()
    texts = loaded.transcribe(clips)
    return texts, time.process_time() - started


def other_sounds(noise: Path) -> Iterator[tuple[str, np.ndarray]]:
    for path in sorted(noise.glob("*.flac")):
        samples = reading.load(AudioRef(str(path)))
        yield path.stem, samples
        yield f"{path.stem}, 40 dB quieter", samples / 100
        yield f"{path.stem}, for over two minutes", np.resize(samples, 130 * SAMPLE_RATE)
    for seconds in (0.8, 5, 40):
        moments = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
        yield f"{seconds} s of silence", np.zeros(len(moments))
        yield f"{seconds} s of hiss", np.random.default_rng(0).normal(0, 0.01, len(moments))
        for pitch in (50, 220, 440, 1000):
            tone = 0.3 * np.sin(2 * np.pi * pitch * moments)
            yield f"{seconds} s of {pitch} Hz", tone
            yield f"{seconds} s of beeps at {pitch} Hz", tone * (moments % 0.5 < 0.25)


def clip_of(manifest: Path, row: Record, gain: int) -> np.ndarray:
    samples = reading.load(AudioRef(str(manifest.parent / row["audio"])))
    if gain:
        samples = np.round(samples * 10 ** (gain / 20) * 32768) / 32768
    return samples


def compared(model: Model, clips: list[np.ndarray], once: bool, warm_up: bool, detector_first: bool) -> Record:
    """The texts and the time with and without the detector, and the detector's own time."""
    opened(model, True)
    levelled = [audible(clip) for clip in clips]
    started = time.process_time()
    parts = [speech_parts(clip) for clip in levelled]
    detector_time = time.process_time() - started
    changed = [place for place, clip in enumerate(clips) if parts[place] != [(0, len(clip))]]
    if once:
        texts_on, time_on = timed(model, True, clips)
        texts_off = list(texts_on)
        for place in changed:
            texts_off[place] = opened(model, False).transcribe(clips[place])
        time_off = time_on - detector_time
    else:
        if warm_up:
            opened(model, True).transcribe(clips)
            opened(model, False).transcribe(clips)
        # The order alternates, since a later call finds warmer caches.
        results = {each: timed(model, each, clips) for each in (detector_first, not detector_first)}
        texts_on, time_on = results[True]
        texts_off, time_off = results[False]
    return {
        "on": texts_on,
        "off": texts_off,
        "time_on": time_on,
        "time_off": time_off,
        "detector_time": detector_time,
        "seconds": sum(map(len, clips)) / SAMPLE_RATE,
        "changed": len(changed),
        "emptied": parts.count([]),
    }


def error_rate(records: list[Record], key: str) -> float:
    errors = 0
    words = 0
    for record in records:
        for reference, hypothesis in zip(record["references"], record[key], strict=True):
            said = words_of(NAMED["basic"](reference))
            errors += Levenshtein.distance(said, words_of(NAMED["basic"](hypothesis)))
            words += len(said)
    return 100 * errors / words


def table_row(name: str, records: list[Record]) -> str:
    def total(key: str) -> float:
        return sum(record[key] for record in records)

    cells = [
        name,
        sum(len(record["on"]) for record in records),
        f"{total('emptied')}, {total('changed') - total('emptied')}",
        f"{error_rate(records, 'off'):.2f}",
        f"{error_rate(records, 'on'):.2f}",
        f"{total('seconds') / total('time_off'):.0f}",
        f"{total('time_on') / total('time_off') - 1:+.1%}",
        f"{total('detector_time') / total('time_off'):.1%}",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def measured(options: argparse.Namespace, manifest: Path, gain: int, done: list[Record]) -> Iterator[Record]:
    """A record for each call's clips. Those that are not yet `done` are measured, and added to the progress file."""
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    if options.limit:
        rows = rows[:: max(len(rows) // options.limit, 1)][: options.limit]
    for number, start in enumerate(range(0, len(rows), CLIPS_A_CALL)):
        own = rows[start : start + CLIPS_A_CALL]
        key = [
            *options.model,
            options.once,
            options.warm_up,
            gain,
            *(str(manifest.parent / row["audio"]) for row in own),
        ]
        record = next((each for each in done if each["key"] == key), None)
        if record is None:
            clips = [clip_of(manifest, row, gain) for row in own]
            record = compared(options.model, clips, options.once, options.warm_up, detector_first=number % 2 == 0)
            record |= {"key": key, "references": [row["text"] for row in own]}
            with options.progress.open("a") as file:
                print(json.dumps(record), file=file)
        yield record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("manifests", type=Path, nargs="+", help="JSON lines with `audio` and `text`")
    parser.add_argument("--noise", type=Path, required=True, help="a folder of FLAC files without speech")
    parser.add_argument("--progress", type=Path, required=True, help="keeps what has been measured")
    parser.add_argument("--limit", type=int, help="clips of each set, spread over it")
    parser.add_argument("--once", action="store_true", help="decode a clip once if the detector leaves it whole")
    parser.add_argument("--warm-up", action="store_true", help="decode all clips untimed first, for steadier times")
    parser.add_argument("--precision", default="fp32")
    options = parser.parse_args()
    options.model = Model(options.model, options.precision)

    sounds = dict(other_sounds(options.noise))
    texts = opened(options.model, True).transcribe(list(sounds.values()))
    invented = {name: text for name, text in zip(sounds, texts, strict=True) if text}
    print(f"{options.model.name} writes for {len(invented)} of {len(sounds)} sounds without speech.", invented or "")
    if options.once:
        print("A clip that the detector leaves whole is the same input both ways, and was decoded once. The time")
        print("without the detector is the time with it, less the detector's own.")

    options.progress.touch()
    done = [json.loads(line) for line in options.progress.read_text().splitlines()]
    print("| Set | Clips | Emptied, cut | WER without | WER with | Times real time | More time | The detector's own |")
    print("|---|---|---|---|---|---|---|---|")
    everything = []
    for manifest in options.manifests:
        for gain in GAINS:
            records = list(measured(options, manifest, gain, done))
            print(table_row(f"{manifest.parent.name}/{manifest.stem}, {gain} dB", records), flush=True)
            everything += records
    print(table_row("All", everything))


if __name__ == "__main__":
    main()
