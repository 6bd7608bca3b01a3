"""Joins short clips into long recordings whose sentence times are then known.

python benchmarks/long_recordings.py DATA OUT

DATA holds librispeech-3h/ and commonvoice/zh-CN/. OUT gets a folder for each language and split, with each recording,
its plain text and, in `truth/`, its sentences and words. It also gets the short clips for fine-tuning.
"""

import argparse
import json
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import torchaudio
import transformers

from asr_train.audio.reading import load
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Utterance
from asr_train.data.formats import read_utterances
from asr_train.data.formats.native import as_row
from asr_train.data.formats.source import ReadOptions
from asr_train.text.scripts import join, words_of

TIMING_MODEL = "facebook/wav2vec2-base-960h"
Timed = tuple[str, float, float]


class WordTimer:
    """Forces a sentence's own text onto its own clip, with transformers and torchaudio alone."""

    def __init__(self) -> None:
        self.model = transformers.AutoModelForCTC.from_pretrained(TIMING_MODEL).eval()
        self.processor = transformers.AutoProcessor.from_pretrained(TIMING_MODEL)

    @torch.no_grad()
    def __call__(self, samples: np.ndarray, text: str) -> list[Timed]:
        inputs = self.processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        scores, tokens = self.model(**inputs).logits.log_softmax(-1), self.processor.tokenizer(text).input_ids
        (path,), (path_scores,) = torchaudio.functional.forced_align(scores, torch.tensor([tokens]))
        spans, space = torchaudio.functional.merge_tokens(path, path_scores), self.processor.tokenizer.vocab["|"]
        words = [list(group) for is_space, group in groupby(spans, lambda span: span.token == space) if not is_space]
        return [(word, each[0].start / 50, each[-1].end / 50) for word, each in zip(text.split(), words, strict=True)]


def whole_clip(samples: np.ndarray, text: str) -> list[Timed]:
    """Without a model to time them, each word has the times of its sentence."""
    return [(word, 0, len(samples) / SAMPLE_RATE) for word in words_of(text)]


def write_recording(folder: Path, name: str, clips: list[Utterance], timer: Any) -> None:
    (folder / "truth").mkdir(parents=True, exist_ok=True)
    sentences, start = [], 0.0
    with soundfile.SoundFile(folder / f"{name}.flac", "w", SAMPLE_RATE, 1) as file:
        for clip in clips:
            file.write(samples := load(clip.audio).clip(-1, 1))
            words = [(word, start + first, start + last) for word, first, last in timer(samples, clip.text)]
            end = start + len(samples) / SAMPLE_RATE
            sentences.append({"text": clip.text, "start": start, "end": end, "words": words})
            start = end
    (folder / f"{name}.txt").write_text(join([each["text"] for each in sentences]) + "\n")
    (folder / "truth" / f"{name}.truth").write_text(json.dumps(sentences))
    print(f"{folder / name}: {len(clips)} sentences, {start / 60:.1f} minutes", flush=True)


def truth_of(recording: Path) -> list[dict[str, Any]]:
    return json.loads((recording.parent / "truth" / f"{recording.stem}.truth").read_text())


def write_clips(path: Path, clips: list[Utterance]) -> None:
    """At 16 kHz, so that every trainer reads the same samples."""
    (folder := path.with_name("clips")).mkdir(exist_ok=True)
    rows = []
    for clip in clips:
        soundfile.write(audio := (folder / f"{clip.id}.flac").resolve(), load(clip.audio).clip(-1, 1), SAMPLE_RATE)
        rows.append(as_row(clip._replace(audio=AudioRef(str(audio))), None))
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def read_clips(path: Path) -> list[Utterance]:
    return list(read_utterances(str(path), ReadOptions()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    english, mandarin = options.data / "librispeech-3h", options.data / "commonvoice/zh-CN"
    for split, every in (("train", 10), ("dev", 8)):
        clips = read_clips(english / f"{split}.jsonl")[::every]
        write_clips(options.out / f"en-{split}.jsonl", [clip._replace(text=str(clip.text).lower()) for clip in clips])
        write_clips(options.out / f"zh-{split}.jsonl", read_clips(mandarin / f"{split}.tsv"))
    timer = WordTimer()
    for split in ("dev", "test"):
        write_recording(options.out / f"zh-{split}", "joined", read_clips(mandarin / f"{split}.tsv"), whole_clip)
        clips = sorted(read_clips(english / f"{split}.jsonl"), key=lambda clip: clip.id)
        for speaker, own in groupby(clips, lambda clip: clip.speaker):
            write_recording(options.out / f"en-{split}", str(speaker), list(own), timer)


if __name__ == "__main__":
    main()
