"""Transcribes audio files with the model in this folder: python transcribe.py FILE...

It needs only: pip install pywhispercpp soundfile soxr
whisper.cpp's own program takes the model too: whisper-cli --model ggml-model.bin --language CODE FILE
"""

import json
import sys
from pathlib import Path

import soundfile
import soxr
from pywhispercpp.model import Model


def main(paths: list[str]) -> None:
    folder = Path(__file__).parent
    options = json.loads((folder / "transcribe_options.json").read_bytes())
    model = Model(str(folder / "ggml-model.bin"), redirect_whispercpp_logs_to=None, print_progress=False, **options)
    for path in paths:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        segments = model.transcribe(soxr.resample(samples.mean(axis=1), rate, 16000))
        text = " ".join(segment.text for segment in segments)
        print(f"{Path(path).stem}\t{' '.join(text.split())}")


if __name__ == "__main__":
    main(sys.argv[1:])
