"""Where `transcribe` puts subtitles."""

import logging
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from asr_train.core.errors import UserError
from asr_train.core.outputs import OutputFile, Outputs
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.core.writing import writing
from asr_train.data.corpus import Corpus
from asr_train.decoding.subtitles import KINDS, subtitles
from asr_train.decoding.transcript import Transcript

logger = logging.getLogger(__name__)


class SubtitleWriter:
    def __init__(self, options: Namespace, corpora: Sequence[Corpus]) -> None:
        """Checks every file that it will write, before any decoding."""
        self.kind, folder = options.output_format, options.output_dir
        if not self.kind or options.json:
            raise UserError("Subtitles need --output-format srt or vtt, and no --json.")
        self.files: dict[str, OutputFile] = {}
        ids = [utterance.id for corpus in corpora for utterance in corpus.index]
        if folder is None:
            if len(ids) > 1:
                raise UserError(
                    f"There are {len(ids)} recordings. Name a folder for their subtitles with --output-dir."
                )
            return
        outputs = Outputs(options.data, [options.model, options.lm])
        if not Path(folder).is_dir():
            with writing(folder):
                outputs.folder(folder).mkdir(parents=True, exist_ok=True)
        for key in ids:
            if key in self.files:
                raise UserError(f"Two recordings are named '{key}', so their subtitles would be one file. Rename one.")
            name = "".join(each if each.isprintable() and each not in "/\\%" else quote(each, "") for each in key)
            self.files[key] = outputs.file(str(Path(folder, f"{name}.{self.kind}")), KINDS[self.kind])
        outputs.require_unread(file for corpus in corpora for file in corpus.index.meta["files"])

    def write(self, corpus: Corpus, found: Mapping[int, Transcript]) -> None:
        for row, transcript in sorted(found.items()):
            lines = subtitles(transcript, self.kind, int(corpus.index.samples[row]) / SAMPLE_RATE)
            if file := self.files.get(corpus.index[row].id):
                file.write(lines)
                logger.info("Wrote %s", file.path)
            else:
                sys.stdout.writelines(lines)
