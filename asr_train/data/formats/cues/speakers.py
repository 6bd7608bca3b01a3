"""Tells a speaker's name before a colon from spoken words before one."""

import re
from collections import Counter
from typing import NamedTuple

from asr_train.text.punctuation import ends_sentence

_TURN = re.compile(r"^(?:>>+|[-–—](?!\d))\s*")
_NAME = r"[^\W\d][\w.'-]{0,20}(?:,? [\w.'-]{1,20}){0,3}"
_LABEL = re.compile(rf"(?:\[([^\[\]]{{1,40}})\]|({_NAME})(?: \([^()]{{1,30}}\))?)(?::\s+|:$|：)(?![“„«「『\"])")


class Spoken(NamedTuple):
    lines: list[str]
    speakers: set[str]


def without_speakers(cues: list[list[str]]) -> list[Spoken]:
    """Takes the names, and the dashes that mark a turn, off the lines of each cue of a transcript."""
    labels = [[_label(line, before) for before, line in zip(["", *own], own, strict=False)] for own in cues]
    counts = Counter(label[2] for own in labels for label in own if label)
    is_labelled = [any(own) for own in labels if own]
    names_its_speakers = bool(is_labelled) and (is_labelled[0] or sum(is_labelled) >= len(is_labelled) / 4)
    names_each = len(is_labelled) > 2 and all(is_labelled)

    def is_a_speaker(label: re.Match[str]) -> bool:
        name = label[2]
        rest = label.string[label.end() :]
        if label[1] or (name.isupper() and rest != rest.upper()):
            return True
        return names_each or (names_its_speakers and counts[name] > 1)

    found = []
    for lines, own in zip(cues, labels, strict=True):
        names = [label if label and is_a_speaker(label) else None for label in own]
        texts = (_TURN.sub("", line)[name.end() if name else 0 :] for line, name in zip(lines, names, strict=True))
        found.append(Spoken([*filter(None, texts)], {name[1] or name[2] for name in names if name}))
    return found


def _label(line: str, before: str) -> re.Match[str] | None:
    """What could be a name: it starts a turn, and neither its first nor its last word is in lower case."""
    label = _LABEL.match(_TURN.sub("", line))
    if not label or label[1]:
        return label
    starts_a_turn = not before or _TURN.match(line) or ends_sentence(before) or _LABEL.match(before)
    words = label[2].split()
    if starts_a_turn and not (words[0][0].islower() or words[-1][0].islower()):
        return label
    return None
