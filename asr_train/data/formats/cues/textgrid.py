"""Praat's TextGrid, with a tier for each speaker, or with an aligner's tiers of words and phones."""

import re
from itertools import combinations
from pathlib import Path

import numpy as np
from praatio import textgrid as praat
from praatio.utilities.errors import PraatioException

from asr_train.core.errors import UserError
from asr_train.data.formats.cues.cue import Cue
from asr_train.data.formats.remote_path import local_copy
from asr_train.text.scripts import join

_LEVEL = re.compile(r"(?:(.*?)[\s_-]+)?(words?|phones?|phonemes?|syllables?)", re.IGNORECASE)
_SILENCES = ("sil", "sp", "<eps>", "<sil>")
_PAUSE, _LONGEST = 0.3, 10.0  # seconds: where words are cut into utterances


def textgrid(path: Path) -> list[Cue]:
    try:
        with local_copy(path) as readable:
            grid = praat.openTextgrid(str(readable), False, "silence", "rename")
    except (PraatioException, ValueError, IndexError, KeyError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is not a whole TextGrid in Praat's text format: {str(error)[:100]}") from error
    sentences: dict[str, list[Cue]] = {}
    words: dict[str, list[Cue]] = {}
    for tier in (each for each in grid.tiers if isinstance(each, praat.IntervalTier)):
        level = _LEVEL.fullmatch(tier.name[:200].strip())
        speaker = level[1] if level else tier.name
        cues = [Cue(a, b, " ".join(text.split()), speaker) for a, b, text in tier.entries if text not in _SILENCES]
        if cues and not level:
            sentences[tier.name] = cues
        elif cues and level and level[2].lower().startswith("word"):
            words[tier.name] = _as_utterances(cues)
    tiers = sentences or words
    if not tiers:
        raise UserError(f"{path} has no interval tier with sentences or words.")
    for (one, first), (other, second) in combinations(tiers.items(), 2):
        if _is_mostly_within(first, second) and _is_mostly_within(second, first):
            raise UserError(
                f"{path}: the tiers '{one}' and '{other}' cover the same speech, so they cannot be two speakers. "
                "Remove the one that is not the transcript."
            )
    return [cue if len(tiers) > 1 else cue._replace(speaker=None) for cues in tiers.values() for cue in cues]


def _as_utterances(words: list[Cue]) -> list[Cue]:
    found = words[:1]
    for word in words[1:]:
        last = found[-1]
        if word.start - (last.end or 0) < _PAUSE and word.start - last.start < _LONGEST:
            found[-1] = last._replace(end=word.end, text=join([last.text, word.text]))
        else:
            found.append(word)
    return found


def _is_mostly_within(cues: list[Cue], others: list[Cue]) -> bool:
    edges = np.array([(each.start, each.end) for each in others]).ravel()
    middles = [(each.start + (each.end or 0)) / 2 for each in cues]
    return bool((edges.searchsorted(middles) % 2).mean() > 0.8)
