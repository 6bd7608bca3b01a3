"""Annotations in tiers: Praat's TextGrid and ELAN. A tier is a speaker, or an aligner's words."""

import logging
import re
from itertools import combinations

import numpy as np
import pympi
from praatio.utilities.errors import PraatioException
from praatio.utilities.textgrid_io import parseTextgridStr

from asr_train.core.errors import UserError, some, suggest
from asr_train.data.formats import text_files
from asr_train.data.formats.roles import how_to_name
from asr_train.data.formats.source import DataSource
from asr_train.data.formats.timed.cues import Cue, joined_words
from asr_train.storage.paths import local_copy
from asr_train.text.scripts import join

_TIER_LEVEL = re.compile(r"(?:(?P<speaker>.*?)[\s_-]+)?(?P<unit>words?|phones?|phonemes?|syllables?)", re.IGNORECASE)
_SILENCES = ("sil", "sp", "<eps>", "<sil>")
_MOST_TIERS = 200
_TRANSCRIPT_TIER = re.compile(r"(?:^|[^a-z])(?:tx|txt|text|transcri[a-z]*|orth[a-z]*)(?:$|[^a-z])", re.IGNORECASE)

Tiers = dict[str, list[Cue]]  # by name


def textgrid(source: DataSource) -> list[Cue]:
    text = "".join(line for _, line in text_files.all_lines(source.path))
    tiers: Tiers = {}
    try:
        for tier in parseTextgridStr(text)["tiers"]:
            name = tier["name"]
            if name in tiers:
                name += f"_{len(tiers) + 1}"
            if tier["class"] == "IntervalTier":
                tiers[name] = [Cue(float(start), float(end), str(label), name) for start, end, label in tier["entries"]]
    except (PraatioException, ValueError, LookupError, AttributeError, TypeError, RecursionError) as error:
        raise UserError(f"{source.path} is not a whole TextGrid in Praat's text format: {str(error)[:100]}") from error
    return _transcript(source, tiers, list(tiers))


def elan(source: DataSource) -> list[Cue]:
    """A tier that depends on another holds a translation or a gloss, unless its name says that it is the text."""
    try:
        with local_copy(source.path) as readable:
            file = pympi.Eaf(str(readable), suppress_version_warning=True)
        origin = int(file.media_descriptors[0].get("TIME_ORIGIN", 0)) if file.media_descriptors else 0
        attributes = {name: file.get_parameters_for_tier(name) for name in file.get_tier_names()}
        tiers = {name: _elan_cues(file, name, origin) for name in attributes if _has_a_root(name, attributes)}
    except Exception as error:  # pympi raises a bare one
        raise UserError(f"{source.path} is not a whole ELAN file: {str(error)[:100]}") from error
    usual = []
    for name in (name for name in tiers if not attributes[name].get("PARENT_REF")):
        children = [each for each in tiers if attributes[each].get("PARENT_REF") == name and tiers[each]]
        texts = [] if _TRANSCRIPT_TIER.search(name) else list(filter(_TRANSCRIPT_TIER.search, children))
        usual += texts or [name]
    return _transcript(source, tiers, usual)


def _has_a_root(name: str, attributes: dict[str, dict[str, str]]) -> bool:
    """pympi would follow a loop of parents for ever."""
    for _ in attributes:
        name = attributes[name].get("PARENT_REF") or ""
        if not name:
            return True
    return False


def _elan_cues(file: pympi.Eaf, tier: str, origin: int) -> list[Cue]:
    """Times count milliseconds from the origin. The parts of an annotation have none of their own, or all of its."""
    speaker = file.get_parameters_for_tier(tier).get("PARTICIPANT") or tier
    texts: dict[tuple[int, int], list[str]] = {}
    for start, end, text, *_ in file.get_annotation_data_for_tier(tier):
        if start is not None and end is not None:
            texts.setdefault((origin + start, origin + end), []).append(text or "")
    return [Cue(start / 1000, end / 1000, join(parts), speaker) for (start, end), parts in sorted(texts.items())]


def _transcript(source: DataSource, tiers: Tiers, usual: list[str]) -> list[Cue]:
    """The cues of the `usual` tiers, or of those whose names start with what the user gives as the column of text."""
    path = source.path
    named = (source.options.columns or {}).get("text")
    if named:
        source.dependencies.used_options.add("columns")
        usual = [name for name in tiers if name == named] or [name for name in tiers if name.startswith(named)]
        if not usual:
            raise UserError(f"{path} has no tier '{named}'. {suggest(named, tiers)}")
    chosen = _sentences_or_words({name: tiers[name] for name in usual})
    if not chosen:
        raise UserError(f"{path} has no interval tier with sentences or words.")
    if not all(0 <= cue.start <= (cue.end or 0) < 2**31 for cues in chosen.values() for cue in cues):
        raise UserError(f"{path} has an interval that ends before it starts, or lies outside any recording.")
    if len(chosen) > _MOST_TIERS:
        raise UserError(f"{path} has over {_MOST_TIERS} tiers. Name the transcript's with {how_to_name('text')}.")
    for one, other in combinations(chosen, 2):
        if _is_mostly_within(chosen[one], chosen[other]) and _is_mostly_within(chosen[other], chosen[one]):
            raise UserError(
                f"{path}: the tiers '{one}' and '{other}' cover the same speech, so they cannot be two speakers. "
                f"Name the transcript's with {how_to_name('text')}."
            )
    unread = [name for name, cues in tiers.items() if name not in chosen and any(cue.text for cue in cues)]
    if unread:
        source.note(f"The tiers {some(list(chosen), 10)} are read, and not {some(unread, 10)}.", logging.INFO)
    cues = [cue for tier in chosen.values() for cue in tier]
    if len(chosen) == 1:
        return [cue._replace(speaker=None) for cue in cues]
    return cues


def _sentences_or_words(tiers: Tiers) -> Tiers:
    """The tiers of sentences or, if there is none, those of words."""
    sentences = {}
    words = {}
    for name, intervals in tiers.items():
        level = _TIER_LEVEL.fullmatch(name[:200].strip())
        cues = [cue._replace(text=" ".join(cue.text.split())) for cue in intervals]
        cues = [cue for cue in cues if cue.text and cue.text not in _SILENCES]
        if cues and not level:
            sentences[name] = cues
        elif cues and level and level["unit"].lower().startswith("word"):
            words[name] = joined_words([cue._replace(speaker=level["speaker"]) for cue in cues])
    return sentences or words


def _is_mostly_within(cues: list[Cue], others: list[Cue]) -> bool:
    edges = np.array([(cue.start, cue.end) for cue in others]).ravel()
    middles = [(cue.start + (cue.end or 0)) / 2 for cue in cues]
    is_within = edges.searchsorted(middles) % 2  # after a start and before its end
    return bool(is_within.mean() > 0.8)
