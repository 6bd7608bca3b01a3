"""Recordings, each with its transcript in a file of the same name: talk.mp4 with talk.srt, or with talk.en.srt."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from asr_train.core.errors import UserError
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats.cues import cue, stm, subtitles, textgrid, whisper_json
from asr_train.data.formats.source import Source

Parse = Callable[[Path], list[cue.Cue]]

PARSERS: dict[str, Parse] = {  # by suffix, which is also the format's name
    "srt": subtitles.srt,
    "vtt": subtitles.vtt,
    "stm": stm.stm,
    "textgrid": textgrid.textgrid,
    "json": whisper_json.whisper_json,
    "txt": cue.plain_text,
}
_LANGUAGE_TAG = re.compile(r"\.[a-z]{2,3}(?:[-_][a-z0-9]{2,8})*$", re.IGNORECASE)
_TIMED_JSON = re.compile(rf'"(?:{"|".join(whisper_json.LISTS)})"\s*:\s*\[|\A\{{\s*"text"\s*:\s*"[^\n]{{60000}}', re.I)
# whisper.cpp describes its model under "audio".
_MANIFEST_KEY = re.compile(r'"(?:audio|audio_filepath|wav|source|file_name)"\s*:(?!\s*\{\s*"ctx")', re.IGNORECASE)


@dataclass(frozen=True)
class Reader:
    """Of some kinds of transcript. It takes such a file, or a folder of them."""

    kinds: tuple[str, ...]

    def recognises(self, source: Source) -> bool:
        if source.path.is_dir():
            return source.options.transcripts_beside and any(self._transcripts(source, _Recordings(source)))
        return self._is_transcript(source, source.path, _Recordings(source))

    def read(self, source: Source) -> Iterator[Utterance]:
        recordings = _Recordings(source)
        used: dict[Path, Path] = {}  # each recording's transcript
        for path in self._transcripts(source, recordings) if source.path.is_dir() else [source.path]:
            cue.require_small(source.watch(path))
            by_recording = defaultdict(list)
            for each in cue.without_overlaps(PARSERS[self._kind_of(path)](path)):
                by_recording[each.recording].append(each)
            for name, cues in (by_recording or {None: []}).items():
                audio = recordings.of(path, name) or path.with_name(f"{name or path.stem}.wav")  # reported as missing
                other = used.setdefault(audio, path)
                if other != path:
                    kind = self._kind_of(path)
                    choice = f", or choose a kind with data.format={kind} in training, or --format in other commands"
                    raise UserError(
                        f"{audio} has two transcripts, {other.name} and {path.name}. "
                        f"Move one away{choice * (kind != self._kind_of(other))}."
                    )
                yield from _utterances(source, audio, cues, is_timed=self._kind_of(path) != "txt")
        others = []
        for path in source.walk() if source.path.is_dir() else ():
            if path.suffix.lower() not in source.options.audio_suffixes:
                others.append(path)
            elif path not in used:
                yield Utterance(source.name_for(str(path.relative_to(source.folder))), AudioRef(str(path)))
        source.passed_over(sorted(set(others) - set(used.values())), "neither audio nor a recording's transcript")

    def _kind_of(self, path: Path) -> str:
        suffix = path.suffix.lower()[1:]
        if suffix in self.kinds:
            return suffix
        return self.kinds[-1]

    def _transcripts(self, source: Source, recordings: "_Recordings") -> Iterator[Path]:
        return (path for path in source.walk() if self._is_transcript(source, path, recordings))

    def _is_transcript(self, source: Source, path: Path, recordings: "_Recordings") -> bool:
        kind = path.suffix.lower()[1:]
        if kind not in self.kinds:
            return False
        if kind == "json":
            file = source.at(path)
            return bool(_TIMED_JSON.search(file.head)) and not (_MANIFEST_KEY.search(file.head) or file.is_wrapped)
        return kind != "txt" or recordings.of(path) is not None


class _Recordings:
    """Finds the recording that a transcript belongs to."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.listed: dict[Path, dict[str, list[Path]]] = {}  # by folder and stem

    def of(self, transcript: Path, name: str | None = None) -> Path | None:
        """Beside it or under the audio root. Corpora with STM files keep their audio in a sister folder."""
        root = self.source.root
        folder = transcript.parent
        folders = [root / folder.relative_to(self.source.folder)] if root else [folder]
        folders += [folder.with_name(each) for each in ("sph", "wav", "audio") if name and folder.name]
        for stem in [name] if name else [transcript.stem, _LANGUAGE_TAG.sub("", transcript.stem)]:
            for found in (self._in(each).get(stem, []) for each in folders):
                if len(found) > 1:
                    raise UserError(f"{transcript} could be of {found[0].name} or of {found[1].name}. Move one away.")
                if found:
                    return found[0]
        return None

    def _in(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self.listed:
            self.listed[folder] = defaultdict(list)
            for path in sorted(self.source.watch(folder).glob("*")):
                if path.suffix.lower() in self.source.options.audio_suffixes:
                    self.listed[folder][path.stem].append(path)
                    self.listed[folder][path.name].append(path)  # for talk.wav.srt
        return self.listed[folder]


def _utterances(source: Source, audio: Path, cues: list[cue.Cue], is_timed: bool) -> Iterator[Utterance]:
    name = source.name_for(str(audio).removeprefix(f"{source.folder}".rstrip("/") + "/"))
    if not cues:
        yield Utterance(name, AudioRef(str(audio)))
    for number, each in enumerate(cues, 1):
        length = None if each.end is None else round(each.end - each.start, 6)
        # A name in subtitles, such as SPEAKER_00 or MAN, is another person in each recording.
        speaker = each.speaker if each.recording or not each.speaker else f"{name}/{each.speaker}"
        ref = AudioRef(str(audio), float(each.start), length, each.channel)
        key = f"{name}-{number:04d}" if is_timed else name
        yield Utterance(key, ref, each.text, speaker, each.language, stated_duration=length)
