"""Transcribes audio files with the model in this folder: python transcribe.py [--language CODE] FILE...

It needs only: pip install pywhispercpp onnxruntime soundfile soxr
whisper.cpp's own program takes the model too: whisper-cli --no-flash-attn --model ggml-model.bin --language CODE FILE
"""

import atexit
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import _pywhispercpp as whisper_cpp
import numpy as np

from asr_train.export.examples.decoders import Answer, LoopGuard, WhisperRequest
from asr_train.export.examples.files import parser_for, print_transcripts, read_decoding
from asr_train.export.examples.languages import add_language_option

FOLDER = Path(__file__).parent
THREADS = int(os.environ.get("OMP_NUM_THREADS") or min(4, os.cpu_count() or 1))
MOST_TOKENS = 220  # that whisper.cpp writes for a window
SHORTEST = 16_200  # samples; it passes over a clip of under a second


class Recogniser:
    """Calls whisper.cpp's C interface, which tells the tokens too."""

    def __init__(self, folder: Path, decoding: dict[str, Any], language: str | None) -> None:
        whisper_cpp.whisper_log_set(lambda *_: None)
        defaults = whisper_cpp.whisper_context_default_params()
        defaults.flash_attn = False  # which also attends to the padding after the window
        self.context = whisper_cpp.whisper_init_from_file_with_params(str(folder / "ggml-model.bin"), defaults)
        self.decoding = decoding
        self.language = language
        atexit.register(self._close)

    def _close(self) -> None:
        """Without this, whisper.cpp would release its Python callback after Python has ended, and crash."""
        whisper_cpp.whisper_free(self.context)
        whisper_cpp.whisper_log_set(None)

    def decode(self, samples: np.ndarray) -> str:
        request = WhisperRequest(self.decoding, self.language)
        return LoopGuard(partial(self._answer, request), self._spell, request.whisper["classes"]).decode(samples)

    def _answer(self, request: WhisperRequest, samples: np.ndarray) -> Answer:
        padded = np.pad(samples, (0, max(SHORTEST - len(samples), 0)))
        settings = self._settings(request)
        settings.audio_ctx = request.frames(samples)
        settings.language = request.language.choose(partial(self._languages, padded)) or "en"
        whisper_cpp.whisper_full(self.context, settings, padded, len(padded))
        tokens = []
        for segment in range(whisper_cpp.whisper_full_n_segments(self.context)):
            places = range(whisper_cpp.whisper_full_n_tokens(self.context, segment))
            tokens += [whisper_cpp.whisper_full_get_token_data(self.context, segment, place) for place in places]
        text = [token.id for token in tokens if token.id < request.whisper["end"]]
        return Answer(text, len(tokens) < MOST_TOKENS, sum(token.plog for token in tokens))

    def _settings(self, request: WhisperRequest) -> Any:
        settings = whisper_cpp.whisper_full_default_params(
            whisper_cpp.whisper_sampling_strategy.WHISPER_SAMPLING_GREEDY
        )
        settings.n_threads = THREADS
        settings.print_progress = False
        settings.no_timestamps = True
        settings.single_segment = True
        settings.temperature_inc = 0  # it would sample where it is unsure
        settings.no_speech_thold = 2
        settings.translate = request.whisper["task"] == "translate"
        settings.suppress_blank = request.whisper["end"] in request.whisper["suppressed_at_first"]
        settings.suppress_nst = request.whisper["suppresses_signs"]
        if request.whisper["prompt"]:
            settings.set_prompt_tokens(request.whisper["prompt"][1:])  # it adds the prompt's first token itself
        return settings

    def _languages(self, samples: np.ndarray) -> dict[str, float]:
        shares = np.zeros(whisper_cpp.whisper_lang_max_id() + 1, np.float32)
        whisper_cpp.whisper_pcm_to_mel(self.context, samples, len(samples), THREADS)
        whisper_cpp.whisper_lang_auto_detect(self.context, 0, THREADS, shares)
        return {whisper_cpp.whisper_lang_str(number): score for number, score in enumerate(np.log(shares + 1e-30))}

    def _spell(self, tokens: list[int]) -> str:
        pieces = [whisper_cpp.whisper_token_to_bytes(self.context, token) for token in tokens]
        return b"".join(pieces).decode(errors="replace")


def main(arguments: Sequence[object]) -> None:
    parser = parser_for(__doc__)
    add_language_option(parser)
    options = parser.parse_args(list(map(str, arguments)))
    decoding = read_decoding(FOLDER)
    recogniser = Recogniser(FOLDER, decoding, options.language)
    print_transcripts(options.files, recogniser.decode, decoding)


if __name__ == "__main__":
    main(sys.argv[1:])
