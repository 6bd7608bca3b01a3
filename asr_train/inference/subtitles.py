"""Groups timed words into cues that can be read on a screen, and writes them as SRT or WebVTT."""

import html
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from asr_train.core.errors import UserError, suggest
from asr_train.inference.cue_words import CueWord, cue_words, text_of
from asr_train.scoring.results import display_width
from asr_train.search.hypothesis import Segment, Word
from asr_train.storage.outputs import Kind
from asr_train.text.scripts import belongs_to_the_word_before, ends_clause, ends_sentence, mixed_units

KINDS = {
    "srt": Kind("subtitles", rb"1\n\d\d+:\d\d:\d\d,\d{3} --> "),
    "vtt": Kind("subtitles", rb"WEBVTT\n\n"),
}
_SPEAKER_TAGS = {"srt": "[{}] ", "vtt": "<v {}>"}
LINE_WIDTH = 42  # a Chinese or Japanese character counts as two
LONGEST_CUE = 7.0  # seconds
SHORTEST_CUE = 1.0
_LONG_PAUSE = 1.0
_LINGERING = 0.3  # seconds for which a cue stays after its last word
_WORDS_SEARCHED = 200  # for a cut, at the start of a long stretch
_NEVER = -9.0  # the fitness of a cut before a closing mark


class Turn(NamedTuple):
    speaker: str  # the number of a channel, or empty if channels are not told apart
    words: list[CueWord]

    @property
    def segment(self) -> Segment:
        return Segment(self.words[0].start, self.words[-1].end, text_of(self.words))


def turns_of(channels: Mapping[str, tuple[Sequence[Word], Sequence[Segment]]]) -> list[Turn]:
    """The groups of words of all channels, in the order in which they begin."""
    turns = [Turn(speaker, group) for speaker, channel in channels.items() for group in _groups(*channel)]
    return sorted(turns, key=lambda turn: turn.words[0].start)


def segments_of(words: Sequence[Word] | None, segments: list[Segment] | None) -> list[Segment] | None:
    """Returns the model's own segments, or else its words in groups. None if there are no times."""
    if segments is not None or words is None:
        return segments
    return [Turn("", group).segment for group in _groups(words, ())]


def require_possible(kind: str, has_times: bool) -> None:
    if kind not in KINDS:
        raise UserError(f"There are no subtitles of the kind '{kind}'. {suggest(kind, KINDS)}")
    if not has_times:
        raise UserError("This model gives no times, which are needed for subtitles. Use Whisper, CTC or a transducer.")


def subtitles(
    words: Sequence[Word], segments: Sequence[Segment], kind: str, seconds: float, turns: Sequence[Turn] | None = None
) -> Iterator[str]:
    """Yields the lines of a subtitle file, for a recording that lasts so many seconds. Turns are its cues, if given."""
    if kind == "vtt":
        yield "WEBVTT\n\n"
    if turns is None:
        turns = [Turn("", group) for group in _groups(words, segments)]
    limits = [turn.words[0].start for turn in turns[1:]] + [seconds]
    for number, ((speaker, group), limit) in enumerate(zip(turns, limits, strict=False), 1):
        start = group[0].start
        wanted_end = max(group[-1].end + _LINGERING, start + SHORTEST_CUE)
        end = max(min(wanted_end, limit), start + 0.001)
        text = "\n".join(_escaped(line, kind) for line in _lines(group))
        if speaker:
            end = max(end, group[-1].end)  # speakers may overlap
            text = _SPEAKER_TAGS[kind].format(speaker) + text
        if kind == "srt":
            yield f"{number}\n"
        yield f"{_clock(start, kind)} --> {_clock(end, kind)}\n{text}\n\n"


def _groups(all_words: Sequence[Word], segments: Sequence[Segment]) -> list[list[CueWord]]:
    """Cuts the words at long pauses, and then at the best place within any group that is too long."""
    words = cue_words(all_words)
    if not words:
        return []
    fitness = _cut_fitness(words, segments)
    cuts = []
    for place in range(1, len(words)):
        pause = words[place].start - words[place - 1].end
        if pause >= _LONG_PAUSE and fitness[place] > 0:
            cuts.append(place)
    waiting = list(pairwise([0, *cuts, len(words)]))
    waiting.reverse()
    groups = []
    while waiting:
        first, last = waiting.pop()
        cut = _best_cut(words, fitness, first, last)
        if cut is None:
            groups.append(words[first:last])
        else:
            waiting += [(cut, last), (first, cut)]
    return groups


def _cut_fitness(words: list[CueWord], segments: Sequence[Segment]) -> list[float]:
    """Rates the place before each word as the end of a cue."""
    segment_ends = set(accumulate(_letters(segment.text) for segment in segments))
    fitness = [0.0]
    letters_before = 0
    for before, word in pairwise(words):
        letters_before += len(before.text)
        if belongs_to_the_word_before(word.text):
            fitness.append(_NEVER)
            continue
        ends_phrase = word.follows_space and len(mixed_units(before.text)) > 1  # a space in Thai, say
        bonus = 0.0
        if ends_sentence(before.text):
            bonus = 1.0
        elif ends_clause(before.text) or ends_phrase:
            bonus = 0.5
        if letters_before in segment_ends:
            bonus += 0.4
        pause = word.start - before.end
        fitness.append(bonus + pause)
    return fitness


def _best_cut(words: list[CueWord], fitness: list[float], first: int, last: int) -> int | None:
    """Returns the place at which to cut these words, or None if they make one cue."""
    last = min(last, first + _WORDS_SEARCHED)
    if last - first < 2 or _fits_one_cue(words[first:last]):
        return None
    # Between equally good places, the one nearest the middle wins.
    return max(range(first + 1, last), key=lambda cut: fitness[cut] + 0.4 * _balance(cut - first, last - cut))


def _fits_one_cue(words: list[CueWord]) -> bool:
    if words[-1].end - words[0].start > LONGEST_CUE:
        return False
    return all(display_width(line) <= LINE_WIDTH for line in _lines(words))


def _balance(left: int, right: int) -> float:
    """Gives about 0 for equal parts, and far less for a part of only one or two words."""
    shorter = min(left, right)
    return 2 * shorter / (left + right) - 1 - 3 / shorter**2


def _lines(words: list[CueWord]) -> list[str]:
    """Breaks a wide text into two lines of about equal width, after a clause if one ends near the middle."""
    text = text_of(words)
    if display_width(text) <= LINE_WIDTH:
        return [text]
    splits = [[text_of(words[:place]), text_of(words[place:])] for place in range(1, len(words))]
    allowed = [lines for lines in splits if not belongs_to_the_word_before(lines[1])]
    return min(allowed, key=_badness, default=[text])


def _badness(lines: list[str]) -> tuple[bool, int]:
    widest = max(map(display_width, lines))
    is_too_wide = widest > LINE_WIDTH
    if ends_clause(lines[0]):
        return is_too_wide, widest - 8
    return is_too_wide, widest


def _letters(text: str) -> int:
    return len("".join(text.split()))


def _escaped(line: str, kind: str) -> str:
    if kind == "vtt":
        return html.escape(line, quote=False)
    # SRT has no escapes, so what a player would take for markup gets a sign that looks like it.
    return line.replace("<", "‹").replace(">", "›").replace("{\\", "{ \\")


def _clock(seconds: float, kind: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    clock = f"{minutes // 60:02d}:{minutes % 60:02d}:{milliseconds / 1000:06.3f}"
    if kind == "srt":
        return clock.replace(".", ",")
    return clock
