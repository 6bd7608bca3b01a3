"""Takes local paths out of what is written for others to see, such as a page or a tracker's record."""

import re
from collections.abc import Mapping
from typing import Any

from asr_train.core.errors import counted

_URL = re.compile(r".*?://[^/?#]*(?P<path>[^?#]*)")
_ABSOLUTE = re.compile(r"[/\\~]|\.\.?[/\\]|[a-z]:[/\\]|[a-z][a-z0-9+.-]*://", re.IGNORECASE)


def last_name(text: str) -> str:
    """Cuts a path or URL down to its last name, as in `…/train.jsonl`. Any other text stays as it is."""
    url = _URL.match(text)
    if url:
        text = url["path"] or "/"  # the rest may hold a password or a signature
    if not re.search(r"[/\\]", text):
        return text
    return "…/" + re.split(r"[/\\]", text.rstrip("/\\"))[-1]


def shareable_id(utterance_id: str) -> str:
    """An utterance's ID, cut if it is the path of its audio. One such as `ann/001` is a place within its corpus."""
    if _ABSOLUTE.match(utterance_id):
        return last_name(utterance_id)
    return utterance_id


def shareable_name(corpus: str) -> str:
    """A corpus's name, which may be much of its path, cut to the last two parts, as in `…/de/dev`."""
    if _ABSOLUTE.match(corpus):
        return last_name(corpus)
    parts = corpus.split("/")
    if len(parts) <= 2:
        return corpus
    return "/".join(["…", *parts[-2:]])


def distinct(names: list[str]) -> list[str]:
    """The names, each with its number if that is needed to tell them apart."""
    if len(set(names)) == len(names):
        return names
    return [f"{name} ({number})" for number, name in enumerate(names, 1)]


def shareable_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings by dotted key, with paths cut to their last names, and hotwords only counted."""
    shown = {key: _without_paths(value) for key, value in settings.items() if key != "output_dir"}
    hotwords = shown.get("decoding.hotwords")
    if hotwords and isinstance(hotwords, list):
        shown["decoding.hotwords"] = counted(len(hotwords), "phrase")
    shown = {key: value for key, value in shown.items() if not key.startswith("decoding.spellings")}
    return shown


def _without_paths(value: Any) -> Any:
    if isinstance(value, str):
        return last_name(value)
    if isinstance(value, list | tuple):
        return [_without_paths(each) for each in value]
    if isinstance(value, dict):
        return {key: _without_paths(each) for key, each in value.items()}
    return value
