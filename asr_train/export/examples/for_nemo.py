"""Transcribes audio files with the model in this folder: python transcribe.py FILE...

It needs only: pip install 'nemo_toolkit[asr]' onnxruntime soundfile soxr
"""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from asr_train.export.examples.files import parser_for, print_transcripts, read_decoding

FOLDER = Path(__file__).parent


class Recogniser:
    def __init__(self, folder: Path) -> None:
        with redirect_stdout(sys.stderr):  # NeMo logs there, from its import on
            from nemo.collections.asr.models import ASRModel

            self.model = ASRModel.restore_from(str(folder / "model.nemo")).eval()

    def decode(self, samples: np.ndarray) -> str:
        with redirect_stdout(sys.stderr):
            (best,) = self.model.transcribe([samples], verbose=False)
        return str(best.text)


def main(arguments: Sequence[object]) -> None:
    options = parser_for(__doc__).parse_args(list(map(str, arguments)))
    print_transcripts(options.files, Recogniser(FOLDER).decode, read_decoding(FOLDER))


if __name__ == "__main__":
    main(sys.argv[1:])
