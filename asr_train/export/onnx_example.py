"""Transcribes audio files with the model in this folder: python transcribe.py FILE...

It needs only: pip install onnxruntime soundfile soxr
"""

import json
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import soxr

if __name__ == "__main__":
    folder = Path(__file__).parent
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    tokens = json.loads((folder / "tokens.json").read_bytes())
    for path in sys.argv[1:]:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        mono = samples.mean(axis=1) if rate == 16000 else soxr.resample(samples.mean(axis=1), rate, 16000)
        scores, _ = session.run(None, {"waveforms": mono[None], "lengths": np.array([len(mono)], np.int64)})
        best = [token for token, _ in groupby(scores[0].argmax(-1)) if token != tokens["blank"]]
        text = "".join(tokens["pieces"][token] for token in best)
        print(f"{Path(path).stem}\t{' '.join(text.split())}")
