"""Transcribes audio files with the model in this folder: python transcribe.py FILE...

It needs only: pip install onnxruntime soundfile soxr
If the folder has a sentencepiece.model, add sentencepiece. If it has a tokenizer/, add tokenizers.
"""

import json
import sys
from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import soundfile
import soxr


def decoder(folder: Path) -> Callable[[Iterable[int]], str]:
    """Returns the function from each frame's best class to the text."""
    listed = json.loads((folder / "tokens.json").read_bytes())

    tokenizer: Any = None  # needed where some pieces stand for bytes
    if (folder / "sentencepiece.model").exists():
        from sentencepiece import SentencePieceProcessor

        tokenizer = SentencePieceProcessor(model_file=str(folder / "sentencepiece.model"))
    elif (folder / "tokenizer").exists():
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(folder / "tokenizer/tokenizer.json"))

    def decode(frames: Iterable[int]) -> str:
        tokens = [token for token, _ in groupby(frames) if token != listed["blank"]]
        if tokenizer:
            return " ".join(tokenizer.decode(tokens).split())
        pieces = [listed["pieces"][token] for token in tokens]
        return " ".join("".join(pieces).split())

    return decode


def main(paths: list[str]) -> None:
    folder = Path(__file__).parent
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    decode = decoder(folder)
    for path in paths:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        mono = samples.mean(axis=1)
        if rate != 16000:
            mono = soxr.resample(mono, rate, 16000)
        scores, _ = session.run(None, {"waveforms": mono[None], "lengths": np.array([len(mono)], np.int64)})
        print(f"{Path(path).stem}\t{decode(scores[0].argmax(-1).tolist())}")


if __name__ == "__main__":
    main(sys.argv[1:])
