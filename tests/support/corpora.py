"""Made-up speech in which each letter is a tone, so that a tiny model learns it in seconds."""

import json
import random

import numpy as np
import soundfile

PITCHES = {"a": 400, "b": 900, "c": 1800, "d": 3200, " ": 5500}


def speak(text, seed=0, rate=16000, seconds_a_letter=0.14):
    time = np.arange(int(seconds_a_letter * rate)) / rate
    tones = [0.3 * np.sin(2 * np.pi * PITCHES[letter] * time) * np.hanning(len(time)) for letter in text]
    samples = np.concatenate([np.zeros(rate // 20), *tones, np.zeros(rate // 20)])
    return (samples + np.random.default_rng(seed).normal(0, 0.003, len(samples))).astype(np.float32)


def tone_corpus(folder, count, seed=0, name="train", suffix=".wav"):
    draw, rows = random.Random(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        text = " ".join("".join(draw.choices("abcd", k=draw.randint(1, 3))) for _ in range(draw.randint(1, 3)))
        key = f"{name}{number // 4}-0-{number:03d}"
        soundfile.write(folder / f"{key}{suffix}", speak(text, seed * 1000 + number), 16000)
        rows.append({"id": key, "audio": f"{key}{suffix}", "text": text, "speaker": key.partition("-")[0]})
    return write_rows(folder / f"{name}.jsonl", rows)


def pause(seconds, seed=0):
    return np.random.default_rng(seed).normal(0, 0.003, int(16000 * seconds))


def corpus_with_pauses(folder, count):
    draw, manifest = random.Random(0), write_rows(folder / "train.jsonl", [])
    for seed in range(count):
        words = ["".join(draw.sample("abcd", draw.randint(2, 3))) for _ in range(4)]
        first, second = " ".join(words[:2]) + " ", " ".join(words[2:])
        audio = [speak(first, seed), pause(draw.uniform(0.5, 1.5), seed), speak(second, seed)]
        add_clip(manifest, f"paused{seed}", first + second, np.concatenate(audio))
    return manifest


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def add_clip(manifest, key, text, samples):
    """`samples` may be bytes, which are written as they are, or None for a missing file."""
    path = manifest.parent / f"{key}.wav"
    if isinstance(samples, bytes):
        path.write_bytes(samples)
    elif samples is not None:
        soundfile.write(path, samples, 16000)
    write_rows(manifest, [*read_rows(manifest), {"id": key, "audio": path.name, "text": text}])
