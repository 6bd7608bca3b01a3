"""Transcribes audio files with the model in this folder: python transcribe.py FILE...

It needs only: pip install faster-whisper
"""

import json
import sys
from pathlib import Path

from faster_whisper import WhisperModel


def main(paths: list[str]) -> None:
    folder = Path(__file__).parent
    # By default faster-whisper suppresses a list of its own, which has signs that this model may have learnt to write.
    model = WhisperModel(str(folder))
    options = json.loads((folder / "transcribe_options.json").read_bytes())
    for path in paths:
        segments, _ = model.transcribe(path, **options)
        text = "".join(segment.text for segment in segments)
        print(f"{Path(path).stem}\t{' '.join(text.split())}")


if __name__ == "__main__":
    main(sys.argv[1:])
