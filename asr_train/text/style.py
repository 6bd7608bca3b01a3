"""The case and punctuation of transcripts: finding what labels lack, and taking that from a model's transcripts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal, NamedTuple, Self, TypeVar

from rapidfuzz.distance import Levenshtein

from asr_train.text.normalise import NAMED, Normaliser
from asr_train.text.scripts import ends_clause, ends_sentence, is_only_marks, word_spans

Case = Literal["mixed", "lower", "upper", "none"]  # none: the script has no case

Key = TypeVar("Key")

_NEARLY_ALL = 0.9
# Quotes and brackets are left out: one half of a pair may have no word to go with, and normalisers drop asides.
_OPENING_MARKS = "¿¡"
_ELLIPSIS = re.compile(r"\.{2,}|…")  # which a model writes where it has failed to follow
_TURKISH = "tr"  # stands for all languages that have a dotted and a dotless i
_OWN_IS = re.compile("[ıİ]")  # the forms that only those have
_ANY_I = re.compile("[iIıİ]")


class Style(NamedTuple):
    """How a body of transcripts is written."""

    case: Case
    is_punctuated: bool
    has_two_is: bool = False  # a dotted and a dotless one, each with its own capital, as in Turkish

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        cases: Counter[Case] = Counter()
        punctuated = 0
        with_any_i = 0
        with_own_is = 0
        for text in filter(None, texts):
            cases[_case_of(text)] += 1
            punctuated += _is_punctuated(text)
            with_any_i += bool(_ANY_I.search(text))
            with_own_is += bool(_OWN_IS.search(text))
        is_punctuated = punctuated > (1 - _NEARLY_ALL) * cases.total()
        return cls(_usual_case(cases), is_punctuated, has_two_is=2 * with_own_is > with_any_i)

    @property
    def has_one_case(self) -> bool:
        return self.case in ("lower", "upper")


class _Word(NamedTuple):
    opening: str
    letters: str
    closing: str  # marks, with the space that French puts before some
    start: int  # of the letters within the text


@dataclass(frozen=True)
class Restyler:
    """Writes labels with a model's case, its punctuation or both. Their words stay as they are."""

    case: Case | None  # the model's, if the labels are to have it
    adds_punctuation: bool
    has_two_is: bool = False  # whether the labels mostly have; it serves for those that name no language
    spellings: dict[str, str] = field(default_factory=dict)  # how the model writes words within a sentence
    full_stops: dict[str | None, str] = field(default_factory=dict)  # by language: its usual mark at the end

    @classmethod
    def between(cls, labels: Style, model: Style) -> Self | None:
        """The restyler that supplies what the labels lack and the model has. None if there is nothing to supply."""
        case = None
        if labels.has_one_case and model.case not in (labels.case, "none"):
            case = model.case
        adds_punctuation = model.is_punctuated and not labels.is_punctuated
        if case or adds_punctuation:
            return cls(case, adds_punctuation, labels.has_two_is)
        return None

    @property
    def needs_transcripts(self) -> bool:
        return self.case == "mixed" or self.adds_punctuation

    def taught_by(self, transcripts: Iterable[tuple[str, str | None]]) -> Self:
        """A copy that knows the habits in the model's transcripts, which come with their languages."""
        spellings: dict[str, Counter[str]] = defaultdict(Counter)
        endings: dict[str | None, Counter[str]] = defaultdict(Counter)
        for text, language in transcripts:
            words = _words(text)
            rules = language or _case_rules(text, "", self.has_two_is)
            for word in _within_sentences(words):
                spellings[_plain(word.letters, rules)][word.letters] += 1
            if words and ends_sentence(_marks(words[-1])):
                endings[language][_marks(words[-1])] += 1
        return replace(self, spellings=_commonest(spellings), full_stops=_commonest(endings))

    def __call__(self, label: str, transcript: str = "", language: str | None = None) -> str:
        """Restyles one label, given the model's transcript of the same audio."""
        words = _words(label)
        if not words:
            return label
        written = _words(transcript)
        rules = language or _case_rules(label, transcript, self.has_two_is)
        blocks = _aligned_blocks(words, written, rules)
        restyled = words
        if self.adds_punctuation and not _is_punctuated(label):
            restyled = self._punctuated(restyled, written, blocks, language)
        if self.case and _case_of(label) != "mixed":
            restyled = self._cased(restyled, written, blocks, rules)
        result = _rewritten(label, words, restyled)
        if _plain(result, rules) != _plain(label, rules):  # as when ß would become SS
            return label
        return result

    def _punctuated(
        self, words: list[_Word], written: list[_Word], blocks: list["_Block"], language: str | None
    ) -> list[_Word]:
        openings = {}
        closings: dict[int, str] = {}
        for block in blocks:
            if not block.written:
                continue
            if block.given:
                openings[block.given[0]] = written[block.written[0]].opening
            marks = _marks(written[block.written[-1]])
            if marks and block.written.stop < len(written):
                closings.setdefault(block.given.stop - 1, marks)
        ending = _marks(written[-1]) if written else ""
        # A transcript that has lost its way, or has no mark at all, says nothing about the end.
        if not ending and not (blocks[-1].is_match and any(map(_marks, written))):
            ending = self.full_stops.get(language, "")
        closings[len(words) - 1] = ending
        punctuated = []
        for place, word in enumerate(words):
            opening = "".join(mark for mark in openings.get(place, "") if mark in _OPENING_MARKS)
            punctuated.append(
                word._replace(opening=opening + word.opening, closing=word.closing + closings.get(place, ""))
            )
        return punctuated

    def _cased(
        self, words: list[_Word], written: list[_Word], blocks: list["_Block"], language: str | None
    ) -> list[_Word]:
        if self.case != "mixed":
            change = Normaliser(case="upper") if self.case == "upper" else NAMED["lower"]
            return [word._replace(letters=change(word.letters, language)) for word in words]
        inner = set(_within_sentences(written))
        matches = {block.given[0]: written[block.written[0]] for block in blocks if block.is_match}
        # A clip that the model punctuates, and yet begins in lower case, starts within a sentence.
        starts_sentence = not (written and written[0].letters.islower() and any(map(_marks, written)))
        cased = []
        for place, word in enumerate(words):
            letters = NAMED["lower"](word.letters, language)
            spelling = self._usual_spelling(_plain(letters, language))
            if matches.get(place) in inner:
                spelling = matches[place].letters
            letters = _with_capitals_of(spelling, letters)
            if starts_sentence:
                letters = Normaliser(case="upper")(letters[0], language) + letters[1:]
            cased.append(word._replace(letters=letters))
            starts_sentence = ends_sentence(word.closing)
        return cased

    def _usual_spelling(self, word: str) -> str:
        """How the model writes a word within a sentence, if it has. A possessive may go by its stem."""
        stem = word.removesuffix("'s")
        if word not in self.spellings and stem in self.spellings:
            return self.spellings[stem] + "'s"
        return self.spellings.get(word, "")


def agreement(pairs: Iterable[tuple[str, str, str | None]]) -> float:
    """The share of the labels' words that the transcripts have too. Each pair is followed by its language."""
    matched = 0
    total = 0
    for label, transcript, language in pairs:
        matched += _shared_words(label, transcript, language or _case_rules(label, transcript))
        total += len(_words(label))
    return matched / max(total, 1)


def _case_rules(label: str, transcript: str, usually_two_is: bool = False) -> str | None:
    """The language by whose rules a label that names none changes its case. They differ only for the letter i."""
    has_two_is = usually_two_is or bool(_OWN_IS.search(label + transcript))
    if not has_two_is:
        return None
    if _shared_words(label, transcript, None) > _shared_words(label, transcript, _TURKISH):
        return None
    return _TURKISH


def _shared_words(label: str, transcript: str, language: str | None) -> int:
    return sum(block.is_match for block in _aligned_blocks(_words(label), _words(transcript), language))


class _Block(NamedTuple):
    """One word that a label and a transcript share, or all that they have between two such words."""

    given: range
    written: range
    is_match: bool


def _aligned_blocks(given: Sequence[_Word], written: Sequence[_Word], language: str | None) -> list[_Block]:
    first = [_plain(word.letters, language) for word in given]
    second = [_plain(word.letters, language) for word in written]
    blocks = []
    given_end = 0
    written_end = 0
    for match in Levenshtein.opcodes(first, second).as_matching_blocks():  # the last is empty, and lies at the end
        if match.a > given_end or match.b > written_end:
            blocks.append(_Block(range(given_end, match.a), range(written_end, match.b), False))
        for a, b in zip(range(match.a, match.a + match.size), range(match.b, match.b + match.size), strict=True):
            blocks.append(_Block(range(a, a + 1), range(b, b + 1), True))
        given_end = match.a + match.size
        written_end = match.b + match.size
    return blocks


def _words(text: str) -> list[_Word]:
    """The words of a text. Marks that stand alone go with the word before them."""
    words: list[_Word] = []
    for start, end in word_spans(text):
        places = [place for place in range(start, end) if not is_only_marks(text[place])]
        if places:
            first = places[0]
            last = places[-1] + 1
            words.append(_Word(text[start:first], text[first:last], text[last:end], first))
        elif words:
            before = words[-1]
            words[-1] = before._replace(closing=text[before.start + len(before.letters) : end])
    return words


def _rewritten(text: str, words: Sequence[_Word], replacements: Sequence[_Word]) -> str:
    parts = []
    done = 0
    for word, new in zip(words, replacements, strict=True):
        parts += [text[done : word.start - len(word.opening)], new.opening, new.letters, new.closing]
        done = word.start + len(word.letters) + len(word.closing)
    return "".join(parts) + text[done:]


def _marks(word: _Word) -> str:
    """The mark that ends a clause or sentence after this word, if any."""
    if "." in word.letters:  # an abbreviation's own
        return ""
    closing = _ELLIPSIS.sub("", word.closing)
    mark = next((each for each in closing if ends_clause(each) and each != "—"), "")
    if mark and closing[0].isspace():
        return " " + mark
    return mark


def _within_sentences(words: Sequence[_Word]) -> Iterator[_Word]:
    """The words whose case is their own: they start no sentence, and the text is not all capitals or a title."""
    if len(words) > 2 and not any(word.letters.islower() for word in words):
        return
    for before, word in pairwise(words):
        if not ends_sentence(before.closing):
            yield word


def _with_capitals_of(spelling: str, letters: str) -> str:
    if len(spelling) != len(letters):
        return letters
    return "".join(model if model.isupper() else own for model, own in zip(spelling, letters, strict=True))


def _is_punctuated(text: str) -> bool:
    return any(ends_clause(text[start:end]) for start, end in word_spans(text))


def _case_of(text: str) -> Case:
    if text.isupper():
        return "upper"
    if text.islower():
        return "lower"
    if text.lower() == text.upper():
        return "none"
    return "mixed"


def _usual_case(cases: Counter[Case]) -> Case:
    cased = cases.total() - cases["none"]
    if cased <= cases["none"]:
        return "none"
    if cases["mixed"] > (1 - _NEARLY_ALL) * cased:
        return "mixed"
    if cases["upper"] > cases["lower"]:
        return "upper"
    return "lower"


def _plain(text: str, language: str | None) -> str:
    return NAMED["basic"](text, language)


def _commonest(counts: dict[Key, Counter[str]]) -> dict[Key, str]:
    """Each key's commonest value. A tie goes to the one in lower case, whatever the order of the rows."""
    return {key: max(values, key=lambda value: (values[value], value)) for key, values in counts.items()}
