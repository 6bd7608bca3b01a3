"""Recordings, alone or each with its transcript in a file of the same name: talk.mp4 with talk.srt or talk.en.srt."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from asr_train.core.errors import UserError, some
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.formats import unread
from asr_train.data.formats.source import DataSource, Format, has_audio_suffix
from asr_train.data.formats.timed import PARSERS, read_cues
from asr_train.data.formats.timed.cues import Cue
from asr_train.data.formats.timed.segments import JSON_LISTS, timed_header
from asr_train.storage.paths import DataPath
from asr_train.text.languages import language_code
from asr_train.text.scripts import romanised

_LANGUAGE_TAG = re.compile(r"\.(?:words|([a-z]{2,3})(?:[-_][a-z0-9]{2,8})*(?:\.(?:sdh|cc|forced))?)$", re.IGNORECASE)
_UNTIMED = ("txt", "lab", "lrc")  # as a rule
_TIMED_JSON = re.compile(rf'"(?:{"|".join(JSON_LISTS)})"\s*:\s*\[|\A\{{\s*"text"\s*:\s*"[^\n]{{60000}}', re.IGNORECASE)
# whisper.cpp describes its model under "audio".
_MANIFEST_KEY = re.compile(r'"(?:audio|audio_filepath|wav|source|file_name)"\s*:(?!\s*\{\s*"ctx")', re.IGNORECASE)
_MOST_FILES_JUDGED = 100


class _RecordingFinder:
    """Finds the recording that a transcript belongs to."""

    def __init__(self, source: DataSource) -> None:
        self._source = source
        self._listed: dict[DataPath, dict[str, list[DataPath]]] = {}  # by folder and stem

    def find(self, transcript: DataPath, name: str | None = None) -> DataPath | None:
        """The recording beside a transcript or under the audio root. `name` is its stem, if the transcript gives it."""
        folder = transcript.parent
        folders = [folder]
        if self._source.root:
            folders = [self._source.root / folder.relative_to(self._source.folder)]
        stems = [transcript.stem, _LANGUAGE_TAG.sub("", transcript.stem)]  # also for talk.wav.words.json
        if name:
            stems = [name]
        if name and folder.name:  # corpora with STM files keep their audio in a sister folder
            folders += [folder.with_name(sister) for sister in ("sph", "wav", "audio")]
        for stem in stems:
            for place in folders:
                found = self._recordings_in(place).get(stem, [])
                if len(found) > 1:
                    raise UserError(f"{transcript} could be of {found[0].name} or of {found[1].name}. Move one away.")
                if found:
                    return found[0]
        return None

    def _recordings_in(self, folder: DataPath) -> dict[str, list[DataPath]]:
        if folder not in self._listed:
            by_stem = defaultdict(list)
            for path in sorted(self._source.watch(folder).glob("*")):
                if has_audio_suffix(path):
                    by_stem[path.stem].append(path)
                    by_stem[path.name].append(path)  # for talk.wav.srt
            self._listed[folder] = by_stem
        return self._listed[folder]


@dataclass(frozen=True)
class _TranscriptReader:
    """Reads a transcript of one of these kinds, or a folder of them."""

    kinds: tuple[str, ...]

    def recognises(self, source: DataSource) -> bool:
        if source.path.is_dir() and not source.options.transcripts_beside:
            return False
        return any(self._transcripts(source, _RecordingFinder(source)))

    def read(self, source: DataSource) -> Iterator[Utterance]:
        finder = _RecordingFinder(source)
        transcripts = [source.path]
        if source.path.is_dir():
            transcripts = sorted(self._transcripts(source, finder), key=lambda path: _suffix(path) in _UNTIMED)
        used: dict[DataPath, DataPath] = {}  # each recording's transcript
        for path in transcripts:
            for name, cues in self._cues_by_recording(source.at(path)).items():
                audio = finder.find(path, name) or path.with_name(f"{name or path.stem}.wav")  # reported as missing
                other = used.setdefault(audio, path)
                if other == path:
                    yield from _utterances(source, audio, cues, _language_in_name(path, audio))
                    continue
                both = (cues, self._cues_by_recording(source.at(other)).get(name, []))
                if len({romanised("".join(cue.text for cue in each)) for each in both}) > 1:  # Whisper writes several
                    raise self._two_transcripts(audio, other, path)
        if source.path.is_dir():
            yield from _untranscribed(source, used, transcripts)

    def _cues_by_recording(self, file: DataSource) -> dict[str | None, list[Cue]]:
        by_recording = defaultdict(list)
        for cue in read_cues(file, self._kind_of(file.path)):
            by_recording[cue.recording].append(cue)
        return by_recording or {None: []}

    def _two_transcripts(self, audio: DataPath, first: DataPath, second: DataPath) -> UserError:
        remedy = "Move one away"
        kind = self._kind_of(second)
        if kind != self._kind_of(first):
            remedy += f", or choose a kind with data.format={kind} in training, or --format in other commands"
        return UserError(f"{audio} has two transcripts, {first.name} and {second.name}. {remedy}.")

    def _kind_of(self, path: DataPath) -> str:
        if _suffix(path) in self.kinds:
            return _suffix(path)
        return self.kinds[-1]

    def _transcripts(self, source: DataSource, finder: _RecordingFinder) -> Iterator[DataPath]:
        return (path for path in source.files() if self._is_transcript(source, path, finder))

    def _is_transcript(self, source: DataSource, path: DataPath, finder: _RecordingFinder) -> bool:
        kind = _suffix(path)
        if kind not in self.kinds:
            return False
        if kind == "json":
            file = source.at(path)
            return bool(_TIMED_JSON.search(file.head)) and not (_MANIFEST_KEY.search(file.head) or file.is_wrapped)
        if kind in ("tsv", "csv"):
            return finder.find(path) is not None and timed_header(source.at(path)) is not None
        if kind == "lab" and re.match(r"\d+ \d+ \S+\n\d+ \d+ ", source.at(path).head):  # HTK's phones
            return False
        return kind not in _UNTIMED or finder.find(path) is not None


def _utterances(source: DataSource, audio: DataPath, cues: list[Cue], language: str | None) -> Iterator[Utterance]:
    folder = str(source.folder).rstrip("/")
    name = source.name_for(str(audio).removeprefix(f"{folder}/"))
    if not cues:
        yield Utterance(name, AudioRef(str(audio)))
    for number, cue in enumerate(cues, 1):
        length = None
        if cue.end is not None:
            length = round(cue.end - cue.start, 6)
        speaker = cue.speaker
        if speaker and not cue.recording:  # in subtitles, SPEAKER_00 or MAN is another person in each recording
            speaker = f"{name}/{speaker}"
        key = name
        if len(cues) > 1 or cue.end is not None:
            key = f"{name}-{number:04d}"
        ref = AudioRef(str(audio), float(cue.start), length, cue.channel)
        yield Utterance(key, ref, cue.text, speaker, cue.language or language, stated_duration=length)


def _untranscribed(
    source: DataSource, used: Collection[DataPath], transcripts: Collection[DataPath]
) -> Iterator[Utterance]:
    """The folder's recordings that have no transcript. Files of no use are noted."""
    others = set()
    for path in source.files():
        if not has_audio_suffix(path):
            others.add(path)
        elif path not in used:
            yield _whole_recording(source, path)
    source.passed_over(sorted(others.difference(transcripts)), "neither audio nor a recording's transcript")


def _is_bare_audio(source: DataSource) -> bool:
    return source.path.is_dir() or has_audio_suffix(source.path)


def _read_bare_audio(source: DataSource) -> Iterator[Utterance]:
    others = []
    has_audio = False
    for path in source.files():
        if path == source.path or has_audio_suffix(path):
            has_audio = True
            yield _whole_recording(source, path)
        else:
            others.append(path)
    if others and not has_audio:
        raise _nothing_to_read(source, others)
    if not source.options.transcripts_beside:  # whoever transcribes a folder expects its transcripts to be passed over
        others = [path for path in others if _suffix(path) not in PARSERS]
    source.passed_over(others, "not audio")


def _nothing_to_read(source: DataSource, files: list[DataPath]) -> UserError:
    for path in files[:_MOST_FILES_JUDGED]:
        refusal = path.is_file() and unread.refusal(path)
        if refusal:
            return refusal
    names = some([path.name for path in files], 10)
    return UserError(f"{source.path} holds no utterances that can be read, but only {names}.")


def _whole_recording(source: DataSource, path: DataPath) -> Utterance:
    return Utterance(source.name_for(str(path.relative_to(source.folder))), AudioRef(str(path)))


def _language_in_name(transcript: DataPath, audio: DataPath) -> str | None:
    """The language of talk.de.srt, unless the recording has it too. `hi` may stand for the hearing impaired."""
    tag = _LANGUAGE_TAG.search(transcript.stem)
    if tag and len(tag[1] or "") == 2 and tag[1] != "hi" and transcript.stem not in (audio.stem, audio.name):
        return language_code(tag[1])
    return None


def _suffix(path: DataPath) -> str:
    return path.suffix.lower().removeprefix(".")


def _format_of(kinds: Iterable[str]) -> Format:
    reader = _TranscriptReader(tuple(kinds))
    return Format(reader.recognises, reader.read)


RECORDINGS = _format_of(PARSERS)
BY_KIND = {kind: _format_of([kind]) for kind in PARSERS}
BARE_AUDIO = Format(_is_bare_audio, _read_bare_audio)
