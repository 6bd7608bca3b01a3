"""Groups timed words into cues that can be read on a screen, and writes them as SRT or WebVTT."""

import html
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from asr_train.inference.transcript import Transcript
from asr_train.search.hypothesis import Segment, Word
from asr_train.storage.outputs import Kind
from asr_train.text.punctuation import belongs_to_the_word_before, ends_clause, ends_sentence
from asr_train.text.scripts import join, word_spans

KINDS = {"srt": Kind("subtitles", rb"1\n\d\d+:\d\d:\d\d,\d{3} --> "), "vtt": Kind("subtitles", rb"WEBVTT\n\n")}
LINE_WIDTH = 42  # a Chinese or Japanese character counts as two
LONGEST_CUE, SHORTEST_CUE = 7.0, 1.0  # seconds
_LONG_PAUSE = 1.0
_LINGERING = 0.3  # seconds for which a cue stays after its last word


def segments_of(transcript: Transcript) -> list[Segment] | None:
    """The model's own, or else its words in groups. None if it has no times."""
    if transcript.segments is not None or transcript.words is None:
        return transcript.segments
    return [Segment(group[0].start, group[-1].end, _text(group)) for group in _groups(transcript)]


def subtitles(transcript: Transcript, kind: str, seconds: float) -> Iterator[str]:
    """The lines of a file, for a recording that lasts so long."""
    if kind == "vtt":
        yield "WEBVTT\n\n"
    groups = _groups(transcript)
    limits = [*(group[0].start for group in groups[1:]), seconds]
    for number, (group, limit) in enumerate(zip(groups, limits, strict=False), 1):
        start = group[0].start
        end = max(min(max(group[-1].end + _LINGERING, start + SHORTEST_CUE), limit), start + 0.001)
        text = "\n".join(_escaped(line, kind) for line in _lines(_text(group)))
        yield f"{number}\n" * (kind == "srt") + f"{_clock(start, kind)} --> {_clock(end, kind)}\n{text}\n\n"


def _groups(transcript: Transcript) -> list[Sequence[Word]]:
    """Cut at long pauses, and then at the best place within any group that is too long."""
    words = [word for word in transcript.words or () if word.word]
    segment_ends = set(accumulate(_letters(each.text) for each in transcript.segments or ()))
    fitness = [0.0]  # of a cut before each word
    for (before, word), written in zip(
        pairwise(words), accumulate(_letters(each.word) for each in words), strict=False
    ):
        marks = 1.0 if ends_sentence(before.word) else 0.5 if ends_clause(before.word) else 0.0
        pause = word.start - before.end
        fitness.append(-9 if belongs_to_the_word_before(word.word) else marks + 0.4 * (written in segment_ends) + pause)
    cuts = [n for n in range(1, len(words)) if words[n].start - words[n - 1].end >= _LONG_PAUSE and fitness[n] > 0]
    waiting = list(pairwise([0, *cuts, len(words)]))[::-1] if words else []
    groups = []
    while waiting:
        first, last = waiting.pop()
        cut = _best_cut(words, fitness, first, last)
        if cut is None:
            groups.append(words[first:last])
        else:
            waiting += [(cut, last), (first, cut)]
    return list(groups)


def _best_cut(words: list[Word], fitness: list[float], first: int, last: int) -> int | None:
    """None if the words make one cue. Within a long stretch, only the first few cues' worth of words is looked at."""
    last = min(last, first + 200)
    start = words[first].start
    end = words[last - 1].end
    is_short = end - start <= LONGEST_CUE and max(map(_width, _lines(_text(words[first:last])))) <= LINE_WIDTH
    if last - first < 2 or is_short:
        return None
    # Between equally good places, the one nearest the middle wins.
    return max(range(first + 1, last), key=lambda cut: fitness[cut] + 0.4 * _balance(cut - first, last - cut))


def _balance(left: int, right: int) -> float:
    """0 for equal parts, and far below for a part of only one or two words."""
    return 2 * min(left, right) / (left + right) - 1 - 3 / min(left, right) ** 2


def _lines(text: str) -> list[str]:
    """One line, or two of about equal width, broken after a clause if one ends near the middle."""
    splits = [(text[:start].rstrip(), text[start:]) for start, _ in word_spans(text)[1:]]
    splits = [each for each in splits if not belongs_to_the_word_before(each[1])]
    if _width(text) <= LINE_WIDTH or not splits:
        return [text]

    def badness(lines: tuple[str, str]) -> tuple[bool, float]:
        widest = max(map(_width, lines))
        return widest > LINE_WIDTH, widest - 8 * ends_clause(lines[0])

    return list(min(splits, key=badness))


def _text(words: Sequence[Word]) -> str:
    return join(word.word for word in words)


def _letters(text: str) -> int:
    return len("".join(text.split()))


def _width(text: str) -> int:
    widths = (
        2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in text if not unicodedata.combining(each)
    )
    return sum(widths)


def _escaped(line: str, kind: str) -> str:
    """SRT has no escapes, so what a player would take for markup gets a sign that looks like it."""
    if kind == "vtt":
        return html.escape(line, quote=False)
    return line.replace("<", "‹").replace(">", "›").replace("{\\", "{ \\")


def _clock(seconds: float, kind: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    clock = f"{minutes // 60:02d}:{minutes % 60:02d}:{milliseconds / 1000:06.3f}"
    if kind == "srt":
        return clock.replace(".", ",")
    return clock
