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

from asr_train.audio.levels import cut_at_pauses, part_of
from asr_train.export.examples.decoders import without_loops
from asr_train.export.examples.files import parser_for, print_transcripts, read_decoding
from asr_train.export.examples.languages import add_language_option, language_for_a_graph, language_for_a_transducer
from asr_train.text.scripts import join

FOLDER = Path(__file__).parent
RATE = 16000


class Recogniser:
    def __init__(
        self,
        folder: Path,
        hotwords: str | None = None,
        hotwords_score: float = 1.5,
        beam: int | None = None,
        language: str | None = None,
    ) -> None:
        """By default, the hotwords and the beam are the model's own."""
        self.recipe = json.loads((folder / "recogniser.json").read_bytes())
        beam = beam or self.recipe["beam"]
        if hotwords is None and (folder / "hotwords.txt").exists():
            hotwords = str(folder / "hotwords.txt")
        options: dict[str, Any] = {path.stem: str(path) for path in folder.glob("*.onnx")}
        options.update(self.recipe["options"], tokens=str(folder / "tokens.txt"))
        has_a_beam = "modeling_unit" in options  # which is how that search spells hotwords
        if has_a_beam:
            options["bpe_vocab"] = str(folder / "bpe.vocab")
        elif hotwords or beam > 1:
            raise SystemExit("sherpa-onnx has hotwords and a beam only for transducers other than Nemotron.")
        if hotwords and beam <= 1:
            beam = 4
        if beam > 1:
            options.update(decoding_method="modified_beam_search", max_active_paths=beam)
        if hotwords:
            options.update(hotwords_file=hotwords, hotwords_score=hotwords_score)
        self.is_whisper = self.recipe["factory"] == "from_whisper"
        if self.is_whisper and language:
            options["language"] = language
        self.decoding = read_decoding(folder)
        self.language = language  # a caller may change it between clips
        kind = getattr(sherpa_onnx, self.recipe["recogniser"])
        self.sherpa = getattr(kind, self.recipe["factory"])(**options)

    def decode(self, samples: np.ndarray) -> str:
        if not self.is_whisper:
            return self._text_of(samples)
        parts = cut_at_pauses(partial(part_of, samples), len(samples), self.recipe["window_samples"])
        return join(without_loops(self._text_of_a_window, part) for part in parts)

    def _text_of_a_window(self, samples: np.ndarray) -> str:
        """sherpa-onnx stops at six tokens for each second of audio. Silence makes room for fast speech."""
        return self._text_of(np.pad(samples, (0, self.recipe["window_samples"] - len(samples))))

    def _text_of(self, samples: np.ndarray) -> str:
        stream = self.sherpa.create_stream()
        told = not self.is_whisper and language_for_a_transducer(self.decoding, self.language)
        if told:
            stream.set_option("language", told)
        stream.accept_waveform(RATE, np.pad(samples, (self.recipe.get("lead_samples", 0), 0)))
        if "chunk_samples" not in self.recipe:
            self.sherpa.decode_stream(stream)
            return str(stream.result.text)
        # sherpa-onnx decodes only whole chunks, and only once two more frames have come. Silence completes the last.
        silence = self.recipe["least_silence"]
        silence += -(len(samples) + silence) % self.recipe["chunk_samples"]
        silence += 320
        stream.accept_waveform(RATE, np.zeros(silence, np.float32))
        while self.sherpa.is_ready(stream):
            self.sherpa.decode_stream(stream)
        return str(self.sherpa.get_result(stream))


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


def main(arguments: Sequence[object]) -> None:
    decoding = read_decoding(FOLDER)
    parser = parser_for(__doc__)
    parser.add_argument("--hotwords", metavar="FILE", help="one phrase a line, in the place of the model's own")
    parser.add_argument("--hotwords-score", type=float, default=1.5, help="the bonus for each token of those")
    parser.add_argument("--beam", type=int, help="1 is greedy search; hotwords then get 4")
    parser.add_argument("--plain", action="store_true", help="greedy search, without hotwords or the speech detector")
    add_language_option(parser)
    options = parser.parse_args(list(map(str, arguments)))
    language = options.language
    if "known_languages" not in decoding["head"]:
        language = language_for_a_graph(decoding, language)
    if options.plain:
        decoding["detects_speech"] = False
    with tempfile.TemporaryDirectory() as scratch:
        hotwords = None
        beam = options.beam
        if options.plain:
            hotwords = ""
            beam = 1
        elif options.hotwords:
            hotwords = in_the_models_case(Path(options.hotwords), Path(scratch, "hotwords"))
        recogniser = Recogniser(FOLDER, hotwords, options.hotwords_score, beam, language)
    print_transcripts(options.files, recogniser.decode, decoding)


if __name__ == "__main__":
    main(sys.argv[1:])
