"""A timed piece of a transcript, and what all kinds of transcript need mended in them: overlaps and speakers' names."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from asr_train.text.scripts import ends_sentence, join

SLIGHT_OVERLAP = 0.5  # seconds
_PAUSE_SECONDS = 0.3
_LONGEST_SECONDS = 10.0
_TURN = re.compile(r"^(?:>>+|[-–—](?!\d))\s*")
_NAME = r"[^\W\d][\w.'-]{0,20}(?:,? #?[\w.'-]{1,20}){0,3}"
_LABEL = re.compile(
    rf"(?:\[(?P<bracketed>[^\[\]]{{1,40}})\]|(?P<name>{_NAME})(?: \([^()]{{1,30}}\))?)(?::\s+|:$|：)(?![“„«「『\"])"
)
_SPEAKER_WORD = re.compile(
    r"(?:speaker|spk|participant|person|voice|caller|sprecher|locuteur|hablante|说话人|发言人|話者)"
    r"(?:[ _]?\d+|[ _][a-z])|s\d+",
    re.IGNORECASE,
)
_NO_NAME = re.compile(r".*[说說问問道答喊曰]")  # "he said" in Chinese
_INVISIBLE = re.compile(r"[\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]|\x1b\[[\d;]{0,20}m")


class Cue(NamedTuple):
    start: float
    end: float | None  # None: the end of the recording
    text: str
    speaker: str | None = None
    language: str | None = None
    channel: int | None = None
    recording: str | None = None  # its stem, in a file that names it


class Spoken(NamedTuple):
    """A cue's lines without the names in them, and those names."""

    lines: list[str]
    speakers: set[str]


def without_overlaps(cues: Iterable[Cue]) -> list[Cue]:
    """The cues in order of time. A slight overlap is shared out. Cues that overlap more become one."""
    found: list[Cue] = []
    for cue in sorted(cues, key=lambda cue: (cue.recording or "", cue.channel or 0, cue.start)):
        if found:
            found += _separated(found.pop(), cue)
        else:
            found.append(cue)
    return found


def _separated(first: Cue, second: Cue) -> list[Cue]:
    is_same_audio = first.recording == second.recording and first.channel == second.channel
    if not is_same_audio or first.end is None or second.end is None or second.start >= first.end:
        return [first, second]
    shorter = min(first.end - first.start, second.end - second.start)
    if first.end - second.start <= min(SLIGHT_OVERLAP, shorter / 2):
        middle = round((first.end + second.start) / 2, 3)
        return [first._replace(end=middle), second._replace(start=middle)]
    joined = first._replace(end=max(first.end, second.end))
    if first.speaker != second.speaker:
        joined = joined._replace(speaker=None)
    if first.speaker != second.speaker or first.text != second.text:  # otherwise it is only shown twice
        joined = joined._replace(text=join([first.text, second.text]))
    return [joined]


def joined_words(words: list[Cue]) -> list[Cue]:
    """Groups an aligner's single words at their pauses."""
    found = words[:1]
    for word in words[1:]:
        last = found[-1]
        if word.start - (last.end or 0) < _PAUSE_SECONDS and word.start - last.start < _LONGEST_SECONDS:
            found[-1] = last._replace(end=word.end, text=join([last.text, word.text]))
        else:
            found.append(word)
    return found


def visible(text: str) -> str:
    """The text without marks of direction and a terminal's colours."""
    return _INVISIBLE.sub("", text)


def without_speakers(cues: list[list[str]]) -> list[Spoken]:
    """Takes the names, and the dashes that mark a turn, off the lines of each cue of a transcript.

    Only the whole transcript tells a name before a colon from spoken words before one.
    """
    labels = [[_label(line, before) for before, line in pairwise(["", *lines])] for lines in cues]
    names = _speakers_among([of_cue for of_cue in labels if of_cue])
    found = []
    for lines, of_cue in zip(cues, labels, strict=True):
        spoken = Spoken([], set())
        for line, label in zip(lines, of_cue, strict=True):
            text = _TURN.sub("", line)
            if label and (label["bracketed"] or label["name"] in names):
                spoken.speakers.add(label["bracketed"] or label["name"])
                text = text[label.end() :]
            if text:
                spoken.lines.append(text)
        found.append(spoken)
    return found


def _speakers_among(labels: list[list[re.Match[str] | None]]) -> set[str]:
    """The labels that the transcript shows to be names. `labels` has one or None for each line of each cue."""
    named = [label for of_cue in labels for label in of_cue if label and label["name"]]
    counts = Counter(label["name"] for label in named)
    speakers = set(filter(_SPEAKER_WORD.fullmatch, counts))
    is_labelled = list(map(any, labels))
    is_a_series = len(named) == len(counts) and any(name[-1].isdigit() for name in counts)  # Step 1, Step 2
    if len(labels) > 2 and all(is_labelled) and not is_a_series:
        return set(counts)
    # Subtitles for the deaf name a speaker in capitals, and only now and then.
    shouted = [label["name"] for label in named if label["name"].isupper() and _starts_a_sentence(label)]
    recurring = {name for name, count in counts.items() if count > 1}
    takes_turns = len(counts) > 1 or all(map(_starts_a_sentence, named))
    if recurring and takes_turns and (is_labelled[0] or sum(is_labelled) >= len(labels) / 4):
        speakers |= recurring
    if len(shouted) > 1 or speakers:
        speakers.update(shouted)
    return speakers


def _starts_a_sentence(label: re.Match[str]) -> bool:
    rest = label.string[label.end() :]
    return not rest or (rest != rest.upper() and not rest[0].islower())


def _label(line: str, before: str) -> re.Match[str] | None:
    """What could be a name: it starts a turn, and neither its first nor its last word is in lower case."""
    label = _LABEL.match(_TURN.sub("", line))
    if not label or label["bracketed"]:
        return label
    starts_a_turn = not before or _TURN.match(line) or ends_sentence(before) or _LABEL.match(before)
    words = label["name"].split()
    is_no_name = _NO_NAME.fullmatch(label["name"]) or words[0][0].islower() or words[-1][0].islower()
    if starts_a_turn and (_SPEAKER_WORD.fullmatch(label["name"]) or not is_no_name):
        return label
    return None
