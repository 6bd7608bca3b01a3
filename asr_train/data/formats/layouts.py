"""The tables and JSON of other tools, each as a `Layout`; and any other table."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.audio_paths import ROOT_SETTING
from asr_train.data.formats.roles import USUAL, Layout, has_role
from asr_train.data.formats.rows import first_names, flattened, read_rows
from asr_train.data.formats.source import DataSource, Format
from asr_train.data.formats.splits import chosen_split
from asr_train.data.formats.text_files import Record

_COMMON_VOICE_CLIP = re.compile(r"common_voice_([A-Za-z-]+)_\d+")
_PLACEHOLDER = re.compile(r"^(\$\w+|\$?\{\w+\})/*")
_CLIP_IN_A_TURN = re.compile(r"<\|startofspeech\|>!([^<>]+)<\|endofspeech\|>|<audio>(?:([^<>]+)</audio>)?")


def fits(layout: Layout, names: Collection[str]) -> bool:
    """Whether rows with these columns have the layout's audio, and their text in no other column than the layout's."""
    has_its_text = any(name in names for name in layout.names["text"])
    return any(name in names for name in layout.names["audio"]) and (has_its_text or not has_role("text", names))


def _format(layout: Layout, recognises: Callable[[DataSource], bool]) -> Format:
    return Format(recognises, partial(read_rows, layout=layout))


NEMO_ROWS = Layout(
    {"id": (), "audio": ("audio_filepath",), "text": ("text", "answer"), "start": ("offset",), "language": ("lang",)},
    own=("_skipme", "shard_id"),
    prefers_duration=True,
)
NEMO = _format(NEMO_ROWS, lambda source: fits(NEMO_ROWS, source.json_keys))

_WENET = Layout({"id": ("key",), "audio": ("wav",), "text": ("txt",)})
WENET = _format(_WENET, lambda source: fits(_WENET, source.json_keys) and bool(source.json_keys & {"key", "txt"}))

_FUNASR = Layout(
    {"id": ("key",), "audio": ("source",), "text": ("target",), "language": ("text_language",)},
    own=("source_len", "target_len"),  # whose units differ between FunASR's own files
)


def _is_funasr(source: DataSource) -> bool:
    keys = source.json_keys
    return "source" in keys and ("target" in keys or not has_role("audio", first_names(source)))


FUNASR = _format(_FUNASR, _is_funasr)


def _exchange(source: DataSource, entry: Record) -> Iterable[Record]:
    """The row of a chat: the clip in the user's turn, the rest of that turn as its prompt, and the answer."""
    if "messages" in entry.values:
        turns = [turn for turn in entry.records("messages") if turn.required("role").lower() != "system"]
        if [turn.required("role").lower() for turn in turns] not in (["user"], ["user", "assistant"]):
            raise entry.error("expected one user turn and one assistant turn. Put each exchange on its own line")
        question, *answers = map(_content, turns)
    else:
        question = entry.text("query") or ""
        answers = [entry.text("response") or ""]
    clips = [funasr or swift for funasr, swift in _CLIP_IN_A_TURN.findall(question) if funasr or swift]
    listed = entry.values.get("audios") or []
    clips += listed if isinstance(listed, list) else [listed]
    if len(clips) != 1:
        raise entry.error("a row must have one clip: in 'audios', or as <|startofspeech|>!PATH<|endofspeech|>")
    others = {key: value for key, value in entry.values.items() if key not in _PARTS_OF_A_CHAT}
    said = {"audio": clips[0], "text": next(iter(answers), None), "prompt": _CLIP_IN_A_TURN.sub("", question)}
    return [entry.nested(others | said)]


def _content(turn: Record) -> str:
    """A turn's text. One that is a list of parts gets its clips as tags."""
    if not isinstance(turn.values.get("content"), list):
        return turn.text("content") or ""
    texts = []
    for part in turn.records("content"):
        clip = part.label("audio", "audio_url", "path", "url")
        if clip:
            texts.append(f"<audio>{clip}</audio>")
        texts.append(part.text("text") or "")
    return "".join(texts)


_PARTS_OF_A_CHAT = ("messages", "audios", "query", "response")
CHAT = _format(
    Layout({"id": ("key",), "audio": ("audio",), "text": ("text",)}, rows_of=_exchange),
    lambda source: "messages" in source.json_keys or source.json_keys >= {"query", "response"},
)


def _in_the_data_root(source: DataSource, row: Record, written: str) -> AudioRef:
    audio = source.audio(row, _PLACEHOLDER.sub("", written))
    placeholder = _PLACEHOLDER.match(written)
    is_open = placeholder and not (source.options.audio_root or source.options.text_only)
    if placeholder and is_open and source.audio_paths.is_surely_missing(audio):
        raise row.error(f"say which folder {placeholder[1]} stands for, with {ROOT_SETTING}")
    return audio


_SPEECHBRAIN = Layout(
    {
        "id": ("id",),
        "audio": ("wav", "wav.file"),
        "text": ("wrd", "words", "transcript", "text"),
        "start": ("start", "wav.start"),
        "end": ("stop", "wav.stop"),
    },
    time_unit="samples",
    locate=_in_the_data_root,
)


def _is_speechbrain(source: DataSource) -> bool:
    """Whether this is SpeechBrain's CSV, or its JSON object keyed by ID. It has no column named end."""
    names = first_names(source)
    return "id" in names and "end" not in names and fits(_SPEECHBRAIN, names)


SPEECHBRAIN = _format(_SPEECHBRAIN, _is_speechbrain)


def _in_clips(source: DataSource, row: Record, written: str) -> AudioRef:
    if "/" in written:
        return source.audio(row, written)
    return source.audio(row, f"clips/{written}")


_COMMON_VOICE = {"id": (), "audio": ("path",), "text": ("sentence",), "speaker": ("client_id",)}


def _is_common_voice(source: DataSource) -> bool:
    """Whether this is a TSV of Common Voice, or its folder with the audio in clips/."""
    if source.path.is_dir():
        return (source.path / "clips").is_dir() and any(source.path.glob("*.tsv"))
    return source.has_columns("path", "sentence")


def _read_common_voice(source: DataSource) -> Iterator[Utterance]:
    if source.path.is_dir():
        tables = {path.stem: source.at(path) for path in sorted(source.path.glob("*.tsv"))}
        splits = {name: each for name, each in tables.items() if _is_common_voice(each)}
        source = chosen_split(source, splits or tables)
    if source.options.audio_root or (source.folder / "clips").is_dir():
        return read_rows(source, Layout(_COMMON_VOICE, locate=_in_clips))
    return read_rows(source, Layout(_COMMON_VOICE))


def locale_in_name(utterance: Utterance) -> str | None:
    """The language in a Common Voice clip's name, for tables that have no column for it.

    It is kept out of the rows, whose labels checkpoints hold a hash of.
    """
    found = _COMMON_VOICE_CLIP.search(utterance.id)
    return found[1] if found else None


COMMON_VOICE = Format(_is_common_voice, _read_common_voice)


def _segments(source: DataSource, entry: Record) -> Iterator[Record]:
    """The entry itself, or a row for each of its segments, with its fields but for its ID, text and length."""
    segments = entry.values.get("segments")
    if not (isinstance(segments, list) and segments and isinstance(segments[0], dict)):
        yield entry
        return
    own = {*USUAL["id"], *USUAL["text"], "duration", "segments"}
    shared = {key: value for key, value in flattened(entry).values.items() if key.rpartition(".")[2] not in own}
    for segment in entry.records("segments"):
        # Whisper numbers the segments of each recording from 0, which is no ID.
        inner = {key: each for key, each in flattened(segment).values.items() if key != "id" or isinstance(each, str)}
        yield entry.nested(shared | inner)


def _is_any_table(source: DataSource) -> bool:
    if source.path.is_dir():
        return False
    names = first_names(source)
    if source.first_record:
        names = list(flattened(next(_segments(source, source.first_record))).values)
    return bool(source.options.columns) or has_role("audio", names)


COLUMNS = _format(Layout(rows_of=_segments), _is_any_table)
