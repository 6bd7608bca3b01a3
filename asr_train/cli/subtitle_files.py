"""Where `transcribe` puts subtitles."""

import logging
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from asr_train.core.errors import UserError
from asr_train.core.utterance import SAMPLE_RATE, Utterance
from asr_train.data.corpus import Corpus
from asr_train.inference.subtitles import KINDS, subtitles
from asr_train.inference.transcript import Transcript
from asr_train.storage.outputs import OutputFile, Outputs
from asr_train.storage.writing import writing

logger = logging.getLogger(__name__)


class SubtitleWriter:
    def __init__(self, options: Namespace, corpora: Sequence[Corpus]) -> None:
        """Checks every file that it will write, before any decoding."""
        self.kind = options.output_format
        folder = options.output_dir
        if not self.kind or options.json:
            raise UserError("Subtitles need --output-format srt or vtt, and no --json.")
        self.files: dict[Utterance, OutputFile] = {}
        recordings = [utterance for corpus in corpora for utterance in corpus.index]
        if folder is None:
            count = len(recordings)
            if count > 1:
                raise UserError(f"There are {count} recordings. Name a folder for their subtitles with --output-dir.")
            return
        outputs = Outputs(options.data, [options.model, options.lm])
        names = [_name(each, options.data) for each in recordings]
        for name, count in Counter(names).most_common(1):
            if count > 1:
                raise UserError(f"Two recordings are named '{name}', so their subtitles would be one file. Rename one.")
        for recording, name in zip(recordings, names, strict=True):
            path = Path(folder, f"{name}.{self.kind}")
            if not path.parent.is_dir():
                with writing(folder):
                    outputs.folder(str(path.parent)).mkdir(parents=True, exist_ok=True)
            self.files[recording] = outputs.file(str(path), KINDS[self.kind])
        outputs.require_unread(file for corpus in corpora for file in corpus.index.meta["files"])

    def write(self, corpus: Corpus, found: Mapping[int, Transcript]) -> None:
        for row, transcript in sorted(found.items()):
            seconds = int(corpus.index.samples[row]) / SAMPLE_RATE
            lines = subtitles(transcript.words or (), transcript.segments or (), self.kind, seconds)
            file = self.files.get(corpus.index[row])
            if file:
                file.write(lines)
                logger.info("Wrote %s", file.path)
            else:
                sys.stdout.writelines(lines)


def _name(recording: Utterance, data: Sequence[str]) -> str:
    """A file in a folder keeps its place within that folder. Anything else is named by its ID."""
    ref = recording.audio
    audio = Path(ref.path)
    is_whole = not (ref.start or ref.duration) and ref.offset is None
    for folder in (Path(each).absolute() for each in data if is_whole and Path(each).is_dir()):
        if audio.is_relative_to(folder) and ".." not in (inner := audio.relative_to(folder)).parts:
            return str(inner.with_suffix(""))
    return "".join(each if each.isprintable() and each not in "/\\%" else quote(each, "") for each in recording.id)
