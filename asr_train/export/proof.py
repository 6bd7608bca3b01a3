"""Runs an export's own program on a few clips, and compares its transcripts with the model's."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from asr_train.audio.reading import load
from asr_train.core.errors import Disagreement
from asr_train.core.utterance import SAMPLE_RATE, AudioRef
from asr_train.export.copying import PROGRAM
from asr_train.inference.corpus import transcribe_samples
from asr_train.inference.transcriber import Transcriber, plain_forward
from asr_train.scoring.error_rates import Pair, count_errors

# The share of characters that may differ. Rounding tips a choice now and then, and other features do so more often.
_MOST_DIFFERENT = 0.05
_SPARE_CHARACTERS = 10
_LEAST_CONFIDENCE = 0.4  # below it a model only guesses, and any rounding changes its words


class Expected(NamedTuple):
    clip: np.ndarray
    text: str


class Proof(NamedTuple):
    clips: int
    same: int  # of them, whose transcript is the model's to the letter
    characters: int
    different: int
    speed: float | None  # seconds of audio a second, without the start

    def describe(self, runtime: str) -> str:
        text = f"{runtime} gives the model's transcripts on {self.same} of {self.clips} clips"
        text += f", and {self.different} of {self.characters} characters differ."
        if self.speed:
            text += f" It transcribes {self.speed:.3g} s of audio a second here."
        return text


def own_speech() -> list[np.ndarray]:
    """A few English sentences, synthesised by Piper's voice of LJ Speech, which is in the public domain."""
    return [load(AudioRef(str(file))) for file in sorted(Path(__file__).with_name("speech").glob("*.opus"))]


def expected_of(transcriber: Transcriber, clips: Sequence[np.ndarray]) -> list[Expected]:
    """The model's transcripts of those clips in which it is sure of some words."""
    transcriber = transcriber.with_options(confidence=True)
    expected = []
    for clip in clips:
        transcript = transcribe_samples(transcriber, plain_forward(transcriber.model), None, clip)
        if transcript.text and transcript.confidence >= _LEAST_CONFIDENCE:
            expected.append(Expected(clip, transcript.text))
    return expected


def prove(folder: Path, flags: Sequence[str], runtime: str, expected: Sequence[Expected]) -> Proof:
    texts, moments = _run_program([str(folder / PROGRAM), *flags], runtime, [each.clip for each in expected])
    pairs = [Pair("", ours.text, theirs) for ours, theirs in zip(expected, texts, strict=True)]
    counts = count_errors(pairs, "cer")
    seconds = sum(len(each.clip) for each in expected[1:]) / SAMPLE_RATE
    speed = seconds / max(moments[-1] - moments[0], 1e-3) or None
    same = sum(pair.reference == pair.hypothesis for pair in pairs)
    proof = Proof(len(pairs), same, int(counts[:, 3].sum()), int(counts[:, :3].sum()), speed)
    if proof.different > _SPARE_CHARACTERS + _MOST_DIFFERENT * proof.characters:
        worst = pairs[int(counts[:, :3].sum(1).argmax())]
        example = f"It writes {worst.hypothesis!r:.200} for {worst.reference!r:.200}."
        raise Disagreement(f"{proof._replace(speed=None).describe(runtime)} {example} So the export was not kept.")
    return proof


def _run_program(program: Sequence[str], runtime: str, clips: Sequence[np.ndarray]) -> tuple[list[str], list[float]]:
    """Each clip's text, and when it came. The process is another, since a runtime may exit at what it cannot load."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as errors:
        paths = [str(Path(scratch, f"{number}.wav")) for number in range(len(clips))]
        for path, clip in zip(paths, clips, strict=True):
            soundfile.write(path, clip, SAMPLE_RATE, "FLOAT")
        command = [sys.executable, *program, *paths]
        environment = os.environ | {"PYTHONUTF8": "1"}
        texts = []
        moments = []
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8", env=environment) as run:
            for line in run.stdout or ():
                texts.append(line.rstrip("\n").partition("\t")[2])
                moments.append(time.monotonic())
        if run.returncode or len(texts) != len(clips):
            errors.seek(0)
            said = errors.read().strip()[-400:]
            raise Disagreement(f"{runtime} cannot run the export, so it was not kept. It says: {said}")
    return texts, moments
