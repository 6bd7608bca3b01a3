"""Transcribes audio files with the model in this folder: python transcribe.py [--beam N] [--hotwords FILE] FILE...

It needs only: pip install sherpa-onnx onnxruntime soundfile soxr
"""

import json
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sherpa_onnx

from asr_train.export.examples.files import parser_for, print_transcripts, read_decoding

FOLDER = Path(__file__).parent
RATE = 16000
RECIPE = json.loads((FOLDER / "recogniser.json").read_bytes())


def load(hotwords: str | None = None, hotwords_score: float = 1.5, beam: int = 1) -> Any:
    options: dict[str, Any] = {path.stem: str(path) for path in FOLDER.glob("*.onnx")}
    options.update(RECIPE["options"], tokens=str(FOLDER / "tokens.txt"))
    if "joiner" in options:
        options["bpe_vocab"] = str(FOLDER / "bpe.vocab")
    elif hotwords or beam > 1:
        raise SystemExit("sherpa-onnx has hotwords and a beam only for transducers.")
    if hotwords and beam <= 1:
        beam = 4
    if beam > 1:
        options.update(decoding_method="modified_beam_search", max_active_paths=beam)
    if hotwords:
        options.update(hotwords_file=hotwords, hotwords_score=hotwords_score)
    recogniser_class = getattr(sherpa_onnx, RECIPE["recogniser"])
    return getattr(recogniser_class, RECIPE["factory"])(**options)


def in_the_models_case(source: Path, copy: Path) -> str:
    """Copies the hotwords in the model's case. sherpa-onnx gives up the whole list if it cannot spell one line."""
    text = source.read_text(encoding="utf-8-sig")
    pieces = (FOLDER / "tokens.txt").read_text(encoding="utf-8")
    letters = pieces.removeprefix("<blk>")
    if letters.isupper():
        text = text.upper()
    elif letters.islower():
        text = text.lower()
    copy.write_text(text, encoding="utf-8")
    return str(copy)


def transcribe(recogniser: Any, samples: np.ndarray) -> str:
    stream = recogniser.create_stream()
    stream.accept_waveform(RATE, samples)
    if "chunk_samples" not in RECIPE:
        recogniser.decode_stream(stream)
        return str(stream.result.text)
    # sherpa-onnx decodes only whole chunks, and only once two more frames have come. Silence completes the last one.
    silence = RECIPE["least_silence"]
    silence += -(len(samples) + silence) % RECIPE["chunk_samples"]
    silence += 320
    stream.accept_waveform(RATE, np.zeros(silence, np.float32))
    while recogniser.is_ready(stream):
        recogniser.decode_stream(stream)
    return str(recogniser.get_result(stream))


def main(arguments: Sequence[object]) -> None:
    decoding = read_decoding(FOLDER)
    parser = parser_for(__doc__)
    parser.add_argument("--hotwords", metavar="FILE", help="one phrase a line, in the place of the model's own")
    parser.add_argument("--hotwords-score", type=float, default=1.5, help="the bonus for each token of those")
    parser.add_argument("--beam", type=int, default=RECIPE["beam"], help="1 is greedy search; hotwords then get 4")
    options = parser.parse_args(list(map(str, arguments)))
    with tempfile.TemporaryDirectory() as scratch:
        hotwords = None
        if options.hotwords:
            hotwords = in_the_models_case(Path(options.hotwords), Path(scratch, "hotwords"))
        elif (FOLDER / "hotwords.txt").exists():
            hotwords = str(FOLDER / "hotwords.txt")
        recogniser = load(hotwords, options.hotwords_score, options.beam)
    print_transcripts(options.files, partial(transcribe, recogniser), decoding)


if __name__ == "__main__":
    main(sys.argv[1:])
