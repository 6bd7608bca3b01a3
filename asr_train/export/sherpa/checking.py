"""Runs an export's transcribe.py. It gets a process of its own, since sherpa-onnx exits at what it cannot load."""

import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
import torch

from asr_train.audio.probe import probe
from asr_train.core.batch import FILLER, Batch, Row
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.inference.config import DecodingConfig
from asr_train.inference.transcriber import Transcriber
from asr_train.models.contract import Recogniser
from asr_train.scoring.error_rates import Pair, count_errors

logger = logging.getLogger(__name__)

# The share of characters that may differ. Rounding tips a choice now and then, and more often in 8 bits.
_MOST_DIFFERENT = 0.03
_MOST_DIFFERENT_IN_8_BITS = 0.15
_SPARE_CHARACTERS = 10


def require_same_transcripts(
    model: Recogniser, folder: Path, chunk_ms: int | None, speech: Sequence[np.ndarray], is_int8: bool
) -> None:
    if not speech:
        logger.warning("No speech is at hand, so sherpa-onnx is tried only on test signals. Name some with --check-on.")
    clips = speech or [probe(seconds).waveforms[0].numpy() for seconds in (1.7, 3.1)]
    transcriber = Transcriber(model, DecodingConfig(chunk_ms=chunk_ms))
    batches = (Batch.of([torch.from_numpy(clip)], [Row(FILLER.utterance, len(clip))]) for clip in clips)
    ours = [transcriber.of_batch(model, batch)[0].text for batch in batches]
    theirs = _transcribed(folder, clips)
    pairs = [Pair("", *texts) for texts in zip(ours, theirs, strict=True)]
    *edits, characters = count_errors(pairs, "cer").sum(0).tolist()
    same = (
        f"the model's transcripts on {sum(each.reference == each.hypothesis for each in pairs)} of {len(pairs)} clips"
    )
    if sum(edits) > _SPARE_CHARACTERS + characters * (_MOST_DIFFERENT_IN_8_BITS if is_int8 else _MOST_DIFFERENT):
        raise UserError(
            f"sherpa-onnx gives {same}, and {sum(edits)} of {characters} characters differ, so the export was not kept."
            + " Try it without --int8." * is_int8
        )
    logger.info("sherpa-onnx gives %s; %d of %d characters differ.", same, sum(edits), characters)


def _transcribed(folder: Path, clips: Sequence[np.ndarray]) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{number}.wav") for number in range(len(clips))]
        for path, clip in zip(paths, clips, strict=True):
            soundfile.write(path, clip, SAMPLE_RATE, "FLOAT")
        command = [sys.executable, *map(str, [folder / "transcribe.py", "--beam", 1, *paths])]  # greedy, as ours is
        done = subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | {"PYTHONUTF8": "1"})
    if done.returncode:
        raise UserError(f"sherpa-onnx cannot run the export, so it was not kept. It says: {done.stderr.strip()[-400:]}")
    return [line.partition("\t")[2] for line in done.stdout.split("\n")[:-1]]
