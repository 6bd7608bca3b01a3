"""`transcribe MODEL -`: raw audio from standard input, transcribed as it comes."""

import json
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress

from asr_train.audio.raw import raw_samples
from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.inference.corpus import AnyStream
from asr_train.inference.resampled import ResampledStream
from asr_train.inference.transcript import Transcript
from asr_train.storage.files import finite
from asr_train.storage.id_lines import id_line

STANDARD_INPUT = "-"
_OPTIONS_FOR_FILES = (
    "nbest",
    "output_format",
    "output_dir",
    "format",
    "audio_root",
    "channel",
    "subset",
    "split",
    "columns",
    "workers",
)
_CLEAR_LINE = "\r\033[K"


def require_only_the_stream(options: Namespace) -> None:
    """Refuses the arguments that make no sense with standard input."""
    if len(options.data) > 1:
        raise UserError("Standard input (-) cannot be transcribed together with files. Name it alone.")
    for name in _OPTIONS_FOR_FILES:
        if getattr(options, name) is not None:
            raise UserError(f"--{name.replace('_', '-')} does not apply to standard input. Leave it out.")
    if sys.stdin.isatty():
        raise UserError("Standard input is a terminal. Pipe audio in, as from `arecord -t raw -f S16_LE -r 16000`.")


def print_live(inner: AnyStream, sample_rate: int | None, as_json: bool) -> None:
    """Feeds standard input to the stream, and prints its segments until the input ends."""
    stream = ResampledStream(inner, sample_rate or SAMPLE_RATE)
    printer = _Printer(as_json)
    with suppress(KeyboardInterrupt):  # which is how a microphone is stopped
        for samples in raw_samples(sys.stdin.buffer):
            printer.ended(stream.accept(samples))
            printer.partial(stream.partial, stream.settled)
    printer.ended(stream.finish())


class _Printer:
    """Prints segments, numbered from 1. As plain text, a partial result goes to standard error."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.number = 1
        self.shown = ""
        self.settled = ""

    def partial(self, segment: Transcript, settled: str) -> None:
        if segment.text == self.shown and (settled == self.settled or not self.as_json):
            return
        self.shown = segment.text
        self.settled = settled
        if self.as_json:
            self._print_json(segment, is_final=False)
        elif sys.stderr.isatty():
            columns = shutil.get_terminal_size().columns
            tail = segment.text[-columns // 2 :]  # a Chinese character takes two columns
            print(_CLEAR_LINE + tail, end="", file=sys.stderr, flush=True)
        else:
            print(f"... {segment.text}", file=sys.stderr, flush=True)

    def ended(self, segments: Iterable[Transcript]) -> None:
        for segment in segments:
            if self.as_json:
                self._print_json(segment, is_final=True)
            else:
                if sys.stderr.isatty():
                    print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
                print(id_line(str(self.number), segment.text), end="", flush=True)
            self.number += 1
            self.shown = ""
            self.settled = ""

    def _print_json(self, segment: Transcript, is_final: bool) -> None:
        entry = {"id": str(self.number), "final": is_final, "text": segment.text}
        if not is_final:
            entry["settled"] = self.settled
        if is_final and segment.segments:
            entry |= segment.segments[0]._asdict()
            entry |= finite({"confidence": segment.confidence})
            entry["words"] = [finite(word.as_json()) for word in segment.words or ()]
        print(json.dumps(entry, ensure_ascii=False), flush=True)
