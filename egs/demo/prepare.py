"""Synthesises the demo's corpus of spoken commands with Piper voices: prepare.py OUT.

No sentence is in more than one of the training, validation and test sets.
"""

import random
import sys
import wave
from pathlib import Path

import onnxruntime
from huggingface_hub import hf_hub_download
from manifests import write_manifests
from piper import PiperVoice, SynthesisConfig
from tqdm import tqdm

VOICES = ("en/en_US/ljspeech/medium/en_US-ljspeech-medium", "en/en_US/john/medium/en_US-john-medium")
VOICES += ("en/en_GB/cori/high/en_GB-cori-high",)
VOICE_SHARES = (6, 6, 1)  # the last voice takes several times as long to synthesise
SPEEDS = (0.9, 1.0, 1.15)
SIZES = {"train": 400, "valid": 30, "test": 60}

ACTIONS = ("move", "paint", "find", "lift", "count", "wash")
NUMBERS = ("two", "three", "four", "five", "six", "seven")
COLOURS = ("red", "green", "blue", "yellow", "black", "white")
THINGS = ("boxes", "chairs", "bottles", "tables", "candles", "baskets")
ENDINGS = ("now", "today", "please", "again", "slowly", "tomorrow")


def sentences(draw: random.Random, count: int) -> list[str]:
    chosen: dict[str, None] = {}
    while len(chosen) < count:
        words = [draw.choice(options) for options in (ACTIONS, NUMBERS, COLOURS, THINGS, ENDINGS)]
        left_out = draw.choice((1, 2, 4, None, None))
        chosen[" ".join(word for place, word in enumerate(words) if place != left_out)] = None
    return draw.sample(list(chosen), count)


def load_voice(name: str) -> PiperVoice:
    model, config = (hf_hub_download("rhasspy/piper-voices", f"{name}{suffix}") for suffix in (".onnx", ".onnx.json"))
    return PiperVoice.load(model, config)


def main(out: Path) -> None:
    if (out / "test.jsonl").exists():
        return
    onnxruntime.set_seed(0)  # the voices draw noise
    voices, draw = {name: load_voice(name) for name in VOICES}, random.Random(0)
    (out / "audio").mkdir(parents=True, exist_ok=True)
    splits: dict[str, list[dict[str, str]]] = {name: [] for name in SIZES}
    places = [name for name, size in SIZES.items() for _ in range(size)]
    for split, text in zip(tqdm(places, "Synthesising", disable=None), sentences(draw, len(places)), strict=True):
        key, (voice,) = f"{split}-{len(splits[split]):03d}", draw.choices(VOICES, VOICE_SHARES)
        with wave.open(str(out / "audio" / f"{key}.wav"), "wb") as file:
            voices[voice].synthesize_wav(text, file, SynthesisConfig(length_scale=1 / draw.choice(SPEEDS)))
        splits[split].append({"id": key, "audio": f"audio/{key}.wav", "text": text, "speaker": Path(voice).name})
    write_manifests(out, splits)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
