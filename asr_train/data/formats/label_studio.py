"""Label Studio's exports: JSON, JSON-MIN and CSV. Each region of a recording becomes a row."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import unquote

from asr_train.core.utterance import AudioRef
from asr_train.data.formats import text_files
from asr_train.data.formats.roles import USUAL, Layout, how_to_name, named_by_user
from asr_train.data.formats.rows import first_names, read_rows
from asr_train.data.formats.source import DataSource, Format
from asr_train.data.formats.text_files import Record
from asr_train.text.scripts import join

_LOCAL_FILE = re.compile(r".*/data/local-files/\?d=(.+)", re.DOTALL)
_UPLOAD = re.compile(r"(?:.*/data/)?(upload/\d+/((?:[0-9a-f]{8}-)?(.+)))", re.DOTALL)


def _recognises(source: DataSource) -> bool:
    return source.json_keys >= {"data", "annotations"} or {"annotation_id", "annotator"} <= set(first_names(source))


def _rows(source: DataSource, task: Record) -> Iterator[Record]:
    """The regions of the annotation that is marked as right, or else of the last. A prediction is no transcript."""
    named = named_by_user(source).get("text")
    if not isinstance(task.values.get("data"), dict):
        yield from _rows_of_a_summary(task, named)
        return
    data = task.nested(task.values["data"]).values
    annotations = [each for each in task.records("annotations") if not each.flag("was_cancelled")]
    annotations.sort(key=lambda each: each.flag("ground_truth"))
    regions: dict[object, dict[str, Any]] = {}  # a region's label and its text are two results with one ID
    fields = set()
    for place, result in enumerate(annotations[-1].records("result") if annotations else ()):
        value = task.nested(result.values.get("value") or {}).values
        field = text_files.column_name(result.label("from_name") or "")
        if "text" in value:
            if named not in (None, field):
                continue
            fields.add(field)
        regions.setdefault(result.label("id") or place, {}).update(value)
    if len(fields) > 1:
        raise task.error(f"the text could be in {' or in '.join(sorted(fields))}. Choose with {how_to_name('text')}")
    timed = [each for each in regions.values() if "start" in each]
    whole = [each for each in regions.values() if "text" in each and "start" not in each]
    if whole and not any("text" in each for each in timed):
        timed = [{"text": [_joined(task, each["text"]) for each in whole]}]
    for region in timed or [{}]:
        yield _row(task, data, region, named or "text")


def _rows_of_a_summary(task: Record, named: str | None) -> Iterator[Record]:
    """JSON-MIN and CSV list the regions in one column and their texts in another, without what links them."""
    values = {key: _decoded(task, value) for key, value in task.values.items()}
    column = named or next((key for key in values if key in USUAL["text"]), "text")
    texts = values.pop(column, None) or []
    if not isinstance(texts, list):
        texts = [texts]
    timed = next((key for key, value in values.items() if _are_regions(value)), None)
    if timed is None:
        yield _row(task, values, {"text": [_joined(task, each) for each in texts] or None}, column)
        return
    regions = values.pop(timed)
    if texts and len(texts) != len(regions):
        raise task.error(
            f"there are {len(regions)} regions and {len(texts)} texts, and this export does not say which belong "
            "together. Export the project as JSON"
        )
    for region, text in zip(regions, texts or [None] * len(regions), strict=True):
        yield _row(task, values, region | {"text": text}, column)


def _decoded(task: Record, cell: Any) -> Any:
    if isinstance(cell, str) and cell.startswith(('["', "[{", '{"')):
        return text_files.parse_json(cell, task.path, task.line)
    return cell


def _are_regions(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, dict) and "start" in each for each in value)


def _joined(task: Record, text: Any) -> str | None:
    """A text, which may come as the lines of a text area."""
    if isinstance(text, dict):
        text = text.get("text")
    if isinstance(text, list):
        return join(task.nested({"text": line}).text("text") or "" for line in text)
    return task.nested({"text": text}).text("text")


def _row(task: Record, shared: dict[str, Any], region: dict[str, Any], text_column: str = "text") -> Record:
    """Its `channel` is left out: that is 0 for every region, unless the project shows channels apart."""
    own = {"start": region.get("start"), "end": region.get("end"), "label": _joined(task, region.get("labels"))}
    own[text_column] = _joined(task, region.get("text"))
    return task.nested(shared | own)


def _locate(source: DataSource, row: Record, written: str) -> AudioRef:
    """The server's address of a file is no path. An upload may have been kept with or without its random prefix."""
    local = _LOCAL_FILE.fullmatch(written)
    if local:
        return source.audio(row, unquote(local[1]))
    upload = _UPLOAD.fullmatch(written)
    if upload is None:
        return source.audio(row, written)
    candidates = [source.audio(row, unquote(each)) for each in upload.groups()]
    possible = (each for each in candidates if not source.audio_paths.is_surely_missing(each))
    found = (each for each in possible if source.options.text_only or source.path_of(each.path).is_file())
    return next(found, candidates[-1])


_LAYOUT = Layout({"id": (), "text": ("text",)}, locate=_locate, rows_of=_rows)
LABEL_STUDIO = Format(_recognises, partial(read_rows, layout=_LAYOUT))
