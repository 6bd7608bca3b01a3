"""Transcribes audio files with the model in this folder: python transcribe.py FILE...

It needs only: pip install onnxruntime soundfile soxr
If the folder has a sentencepiece.model, add sentencepiece. If it has a tokenizer/, add tokenizers.
If it has an lm.ngrams, add safetensors.
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from asr_train.export.examples.files import parser_for, print_transcripts, read_decoding
from asr_train.export.examples.frames import FrameSearch

FOLDER = Path(__file__).parent


def speller(folder: Path) -> Callable[[list[int]], str]:
    """Returns the function from tokens to their text. The tokenizer is there if some pieces stand for bytes."""
    if (folder / "sentencepiece.model").exists():
        from sentencepiece import SentencePieceProcessor

        return SentencePieceProcessor(model_file=str(folder / "sentencepiece.model")).decode
    if (folder / "tokenizer").exists():
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(folder / "tokenizer/tokenizer.json")).decode
    pieces = json.loads((folder / "tokens.json").read_bytes())["pieces"]
    return lambda tokens: "".join(pieces[token] for token in tokens)


def open_graph(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = False  # it would grow with each new length of audio
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the graphs take turns
    return onnxruntime.InferenceSession(path, options)


class Recogniser:
    """A CTC model in one graph, or a transducer in three."""

    def __init__(self, folder: Path, decoding: dict[str, Any]) -> None:
        self.graphs = {path.stem: open_graph(path) for path in folder.glob("[!.]*.onnx")}
        self.search = FrameSearch(folder, decoding)
        self.spell = speller(folder)

    def decode(self, samples: np.ndarray) -> str:
        inputs = {"waveforms": samples[None], "lengths": np.array([len(samples)], np.int64)}
        if "model" in self.graphs:
            scores, frames = self.graphs["model"].run(None, inputs)
            return self.spell(self.search.ctc_tokens(scores[0, : frames[0]]))
        states, frames = self.graphs["encoder"].run(None, inputs)
        return self.spell(self.search.transducer_tokens(states[0, : frames[0]], self._predict, self._join))

    def _predict(self, context: Sequence[int], state: None) -> tuple[np.ndarray, None]:
        (output,) = self.graphs["decoder"].run(None, {"contexts": np.array([context], np.int64)})
        return output[0], state

    def _join(self, frame: np.ndarray, predicted: list[np.ndarray]) -> np.ndarray:
        inputs = {"encoder_out": np.tile(frame, (len(predicted), 1)), "predictor_out": np.stack(predicted)}
        return np.asarray(self.graphs["joiner"].run(None, inputs)[0])


def main(arguments: Sequence[object]) -> None:
    options = parser_for(__doc__).parse_args(list(map(str, arguments)))
    decoding = read_decoding(FOLDER)
    print_transcripts(options.files, Recogniser(FOLDER, decoding).decode, decoding)


if __name__ == "__main__":
    main(sys.argv[1:])
