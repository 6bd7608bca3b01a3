"""Transcribes audio files with the model in this folder: python transcribe.py [--language CODE] FILE...

It needs only: pip install faster-whisper soundfile soxr
"""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile
from faster_whisper import WhisperModel

from asr_train.audio.tracks import ANY_TAGS
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.export.examples.decoders import Answer, LoopGuard, WhisperRequest
from asr_train.export.examples.files import blocks_of, parser_for, print_transcripts, read_decoding
from asr_train.export.examples.languages import add_language_option

FOLDER = Path(__file__).parent


class Recogniser:
    """Calls faster-whisper's parts. Its own `transcribe` pads the features otherwise than Whisper was trained."""

    def __init__(self, folder: Path, decoding: dict[str, Any], language: str | None) -> None:
        self.model = WhisperModel(str(folder))
        self.decoding = decoding
        self.language = language

    def decode(self, samples: np.ndarray) -> str:
        request = WhisperRequest(self.decoding, self.language)
        guard = LoopGuard(partial(self._answer, request), self.model.hf_tokenizer.decode, request.whisper["classes"])
        return guard.decode(samples)

    def _answer(self, request: WhisperRequest, samples: np.ndarray) -> Answer:
        extractor = self.model.feature_extractor
        features = extractor(np.pad(samples, (0, extractor.n_samples - len(samples))), padding=0)
        encoded = self.model.encode(features[:, : 2 * request.frames(samples)])
        prompt = request.tokens(partial(self._languages, encoded))
        (result,) = self.model.model.generate(
            encoded,
            [prompt],
            beam_size=self.decoding["beam"] or 1,
            length_penalty=self.decoding["length_penalty"],
            max_length=self.model.max_length,
            return_scores=True,
        )
        tokens = result.sequences_ids[0]
        room = min(self.model.max_length // 2, self.model.max_length - len(prompt))  # as CTranslate2 has it
        log_probability = result.scores[0] * len(tokens) ** self.decoding["length_penalty"]
        text = [token for token in tokens if token < request.whisper["end"]]
        return Answer(text, len(tokens) < room, log_probability)

    def _languages(self, encoded: Any) -> dict[str, float]:
        (shares,) = self.model.model.detect_language(encoded)
        return {token.strip("<|>"): float(np.log(share + 1e-30)) for token, share in shares}


def blocks_of_any_file(path: Path) -> Iterator[np.ndarray]:
    """Also reads what only FFmpeg can, such as MP4."""
    try:
        soundfile.info(path)
    except soundfile.SoundFileError:
        yield from _blocks_from_ffmpeg(path)
    else:
        yield from blocks_of(path)


def _blocks_from_ffmpeg(path: Path) -> Iterator[np.ndarray]:
    """faster-whisper 1.2 has such a function too, which fails with PyAV 19."""
    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
    try:
        with path.open("rb") as file, av.open(file, "r", **ANY_TAGS) as container:
            if not container.streams.audio:
                raise OSError("it has no audio track")
            for frame in chain(_frames(container, path), [None]):  # None empties the resampler
                for block in resampler.resample(frame):
                    yield block.to_ndarray()[0] / 32768
    except av.FFmpegError as error:
        raise OSError(error.strerror) from error


def _frames(container: Any, path: Path) -> Iterator[Any]:
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            print(f"A damaged moment of {path} is left out.", file=sys.stderr)


def main(arguments: Sequence[object]) -> None:
    parser = parser_for(__doc__)
    add_language_option(parser)
    options = parser.parse_args(list(map(str, arguments)))
    decoding = read_decoding(FOLDER)
    recogniser = Recogniser(FOLDER, decoding, options.language)
    print_transcripts(options.files, recogniser.decode, decoding, blocks_of_any_file)


if __name__ == "__main__":
    main(sys.argv[1:])
