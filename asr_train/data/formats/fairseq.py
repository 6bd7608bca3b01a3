"""fairseq's manifest for wav2vec: a root folder and rows of path and frames, with the text in a .wrd or .ltr file."""

import re
from collections.abc import Iterator
from pathlib import Path

from asr_train.core.errors import UserError
from asr_train.core.utterance import Utterance
from asr_train.data.formats import text_files
from asr_train.data.formats.source import Source

_START = re.compile(r"[^\t\n]+\s*\n\s*[^\t\n]+(\.\w+)\t\d+\s*(?:\n|$)")


def recognises(source: Source) -> bool:
    found = _START.match(source.head)
    return found is not None and found[1].lower() in source.options.audio_suffixes


def read(source: Source) -> Iterator[Utterance]:
    (_, root), *rows = list(text_files.lines(source.path)) or [(1, "")]
    for (number, line), text in zip(rows, _texts(source, len(rows)), strict=True):
        path, _, frames = line.partition("\t")
        record = text_files.Record({}, source.path, number)
        if not frames.strip().isdigit() or Path(path).suffix.lower() not in source.options.audio_suffixes:
            raise record.error("expected a path, a tab and a number of frames")
        written = path if path.startswith("/") else f"{root.rstrip('/')}/{path}"
        yield Utterance(source.name_for(path), source.audio(record, written), text)


def _texts(source: Source, count: int) -> list[str] | list[None]:
    """They have no IDs, so only their number can show that they belong to the rows."""
    for path in (source.watch(source.path.with_suffix(suffix)) for suffix in (".wrd", ".ltr")):
        if path.is_file():
            texts = [line.strip() for _, line in text_files.all_lines(path)]
            texts = texts if len(texts) == count else list(filter(None, texts))
            if len(texts) != count:
                raise UserError(f"{path} has {len(texts)} transcripts, but {source.path.name} has {count} clips.")
            if path.suffix == ".wrd":
                return texts
            return [each.replace(" ", "").replace("|", " ").strip() for each in texts]
    return [None] * count
