"""Reads a domain's text as people have it: prose, lists, web pages, Word's files, subtitles, manifests and folders."""

import html
import logging
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from xml.etree import ElementTree

from bs4 import BeautifulSoup
from pyarrow import ArrowException, parquet

from asr_train.core.errors import UserError, counted, some
from asr_train.data.formats import text_files
from asr_train.data.formats.delimited import possible_headers, table
from asr_train.data.formats.roles import TEXT_COLUMNS
from asr_train.data.formats.source import DataSource, ReadDependencies, ReadOptions
from asr_train.data.formats.timed import PARSERS
from asr_train.data.formats.transcripts import read_transcripts

logger = logging.getLogger(__name__)

MOST_BYTES = 2 << 30  # of all files together
_MOST_BYTES_OF_MARKUP = 64 << 20  # in one file, which is parsed whole
_PROSE = (".txt", ".text", ".md", ".markdown", ".rst", "")
_PAGES = (".html", ".htm", ".xhtml")
_SUBTITLES = (".srt", ".vtt")
_TABLES = (".csv", ".tsv")
_DATA = (".jsonl", ".json", ".parquet")
_READ = (*_PROSE, *_PAGES, *_SUBTITLES, *_TABLES, *_DATA, ".docx")
_OF_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_BLOCKS = ("p", "div", "li", "td", "th", "br", "title", "pre", "blockquote", *(f"h{size}" for size in range(1, 7)))
# The targets of links, tags, and a terminal's colours.
_NOT_SPOKEN = re.compile(r"\]\([^()\s]*\)|https?://\S+|</?[a-zA-Z][^<>]{0,200}>|\x1b\[[\d;]*m")
_CHARACTERS_AT_ONCE = 1 << 16


def text_files_in(paths: Sequence[str]) -> list[Path]:
    """The files that are named, and those of text within the folders that are."""
    files = []
    for path in map(Path, paths):
        if not path.exists():
            raise UserError(f"There is no file or folder at {path}.")
        if not path.is_dir():
            files.append(path)
            continue
        inside = sorted(each for each in path.rglob("[!.]*") if each.is_file() and not _is_hidden(each, path))
        known = [each for each in inside if _suffix(each) in _READ]
        others = sorted({each.name for each in inside}.difference(each.name for each in known))
        if others:
            logger.warning(
                "%s: %s not read, as they are not text: %s", path, counted(len(others), "file"), some(others)
            )
        files += known
    if sum(file.stat().st_size for file in files) > MOST_BYTES:
        raise UserError(f"There may be {MOST_BYTES >> 30} GB of text. Name the part that is most like the speech.")
    return list(dict.fromkeys(files))


def paragraphs(file: Path) -> Iterator[str]:
    """Stretches of text at whose ends no sentence goes on."""
    suffix = _suffix(file)
    if suffix in (".pdf", ".doc", ".odt", ".rtf", ".xlsx", ".pptx", ".epub"):
        raise UserError(f"{file} cannot be read as it is. Save its text as .txt or .docx, and name that.")
    if suffix == ".docx":
        return _of_word(file)
    if suffix in _PAGES:
        return _of_a_page(file)
    if suffix in _TABLES:
        return map(_without_markup, _of_a_table(file))
    if suffix in _DATA:
        return map(_without_markup, _of_data(file))
    if suffix in _SUBTITLES:
        return _unwrapped(_of_subtitles(file))
    return _unwrapped(map(_without_markup, _lines(file)))


def _without_markup(text: str) -> str:
    return html.unescape(_NOT_SPOKEN.sub(" ", text))


def _of_subtitles(file: Path) -> Iterator[str]:
    _require_small(file, file.stat().st_size)
    parse = PARSERS[_suffix(file).removeprefix(".")]
    return (cue.text for cue in parse(DataSource(file, ReadOptions(), ReadDependencies())))


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _is_hidden(file: Path, folder: Path) -> bool:
    return any(part.startswith(".") for part in file.relative_to(folder).parts)


def _lines(file: Path) -> Iterator[str]:
    """A very long line comes in parts, which are cut between words."""
    characters = 0
    rest = ""
    with text_files.open_text(file) as opened:
        for number in range(1, MOST_BYTES):
            part = text_files.read_text(file, opened.readline, _CHARACTERS_AT_ONCE, number)
            characters += len(part)
            if characters > MOST_BYTES:
                raise UserError(f"{file} unpacks to over {MOST_BYTES >> 30} GB. Name a part of it.")
            if not part:
                break
            line = rest + part
            rest = ""
            if len(part) == _CHARACTERS_AT_ONCE and " " in part:
                line, _, rest = line.rpartition(" ")
            yield line
    yield rest


def _unwrapped(lines: Iterator[str]) -> Iterator[str]:
    """In prose that is wrapped, a sentence goes on in the next line. In a list or a transcript, each line is one."""
    first = list(islice(lines, 200))
    has_sentences_within = sum(bool(re.search(r"\w[.?!]\s+\w", line)) for line in first) > len(first) / 10
    paragraph: list[str] = []
    for line in chain(first, lines):
        paragraph.append(line.strip())
        if not (has_sentences_within and paragraph[-1]) or len(paragraph) > 100:
            yield " ".join(paragraph)
            paragraph = []
    yield " ".join(paragraph)


def _of_a_table(file: Path) -> Iterator[str]:
    """Its column of text. The header is the first row that is wider than any title above it."""
    widest: Counter[str] = Counter()  # by separator
    for header in possible_headers(file):
        width = sum(map(bool, header.names))
        column = _text_column(header.names)
        if column and width > widest[header.separator]:
            return (record.values.get(column, "") for record in table(file, [column]))
        widest[header.separator] = max(widest[header.separator], width)
    raise UserError(f"{file} has no column of text. Name one `text` in its header, or save that column as .txt.")


def _of_data(file: Path) -> Iterator[str]:
    """Rows with a column of text need no audio, and may be too many to index. All else is read as a manifest."""
    if _suffix(file) == ".jsonl":
        first = next((line for _, line in text_files.lines(file)), "{}")
        column = _text_column(text_files.parse_json(first, file, 1))
        if column:
            return (str(record.values.get(column) or "") for record in text_files.json_lines(file))
    try:
        if _suffix(file) == ".parquet":
            rows = parquet.ParquetFile(file)
            column = _text_column(rows.schema_arrow.names)
            if column:
                return (str(each or "") for part in rows.iter_batches(columns=[column]) for each in part[0].to_pylist())
        (found,) = read_transcripts([str(file)])
    except (UserError, ArrowException) as error:
        raise UserError(
            f"{file} has no column of text, and is no manifest with transcripts. Save its text as .txt, and name that. "
            f"As a manifest: {error}"
        ) from error
    return (utterance.text or "" for utterance in found.by_id.values())


def _text_column(names: Collection[str]) -> str | None:
    return next((name for name in TEXT_COLUMNS if name in names), None)


def _of_a_page(file: Path) -> Iterator[str]:
    with text_files.open_text(file) as opened:
        markup = text_files.read_text(file, opened.read, _MOST_BYTES_OF_MARKUP + 1, 1)
    _require_small(file, len(markup))
    page = BeautifulSoup(" ".join(markup.split()), "html.parser")
    for block in page.find_all(_BLOCKS):
        block.insert_before("\n")
        block.append("\n")
    yield from page.get_text().split("\n")


def _of_word(file: Path) -> Iterator[str]:
    try:
        with zipfile.ZipFile(file) as archive:
            _require_small(file, archive.getinfo("word/document.xml").file_size)
            document = ElementTree.fromstring(archive.read("word/document.xml"))
    except (zipfile.BadZipFile, KeyError, ElementTree.ParseError) as error:
        raise UserError(f"{file} is not a Word document: {error}. Save it again, or as .txt.") from error
    gaps = (f"{_OF_WORD}tab", f"{_OF_WORD}br")
    for paragraph in document.iter(f"{_OF_WORD}p"):
        runs = [each for each in paragraph.iter() if each.tag in (f"{_OF_WORD}t", *gaps)]
        yield "".join(run.text or " " for run in runs)


def _require_small(file: Path, size: int) -> None:
    if size > _MOST_BYTES_OF_MARKUP:
        raise UserError(f"{file} has over {_MOST_BYTES_OF_MARKUP >> 20} MB of markup. Save its text as .txt.")
