"""Transcribes audio files with the model in this folder: python transcribe.py [--language CODE] FILE...

It needs only: pip install onnx-asr onnxruntime soundfile soxr
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_asr

from asr_train.export.examples.decoders import without_loops
from asr_train.export.examples.files import parser_for, print_transcripts, read_decoding
from asr_train.export.examples.languages import add_language_option, language_for_a_graph

FOLDER = Path(__file__).parent


class Recogniser:
    def __init__(self, folder: Path, decoding: dict[str, Any], language: str | None = None) -> None:
        recipe = json.loads((folder / "recogniser.json").read_bytes())
        self.model = onnx_asr.load_model(recipe["model"], folder, quantization=recipe["quantization"])
        self.decoding = decoding
        self.language = language

    def decode(self, samples: np.ndarray) -> str:
        language = language_for_a_graph(self.decoding, self.language)
        if self.decoding["head"]["name"] == "whisper":
            return without_loops(lambda part: self.model.recognize(part, language=language), samples)
        return str(self.model.recognize(samples))


def main(arguments: Sequence[object]) -> None:
    parser = parser_for(__doc__)
    add_language_option(parser)
    options = parser.parse_args(list(map(str, arguments)))
    decoding = read_decoding(FOLDER)
    print_transcripts(options.files, Recogniser(FOLDER, decoding, options.language).decode, decoding)


if __name__ == "__main__":
    main(sys.argv[1:])
