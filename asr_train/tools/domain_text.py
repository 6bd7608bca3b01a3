"""Builds a language model over a recogniser's tokens from files of text."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from asr_train.core.errors import UserError, counted, some
from asr_train.data.formats.documents import paragraphs
from asr_train.search.token_lm import TokenModel
from asr_train.text.ngrams import estimate
from asr_train.text.scripts import mixed_units
from asr_train.text.token_text import TokenText, sentences_of, spoken_words
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_MOST_NGRAMS = 5_000_000  # which take 80 MB
_MOST_LETTERS = 200  # a larger vocabulary holds pieces of words, and needs a shorter context
_ORDER_OF_PIECES = 4
_ORDER_OF_LETTERS = 8
_MOST_UNSPELT = 0.5
_SHORTEST_PART = 3  # words of a transcript, which count if they are a whole sentence of the text
_TELLING_RUN = 8  # which count anywhere in a sentence


class HeldOutText:
    """Finds transcripts in a text whose sentences may begin and end elsewhere, as the cues of subtitles do."""

    def __init__(self, transcripts: Iterable[str]) -> None:
        self.parts: set[tuple[str, ...]] = set()
        for transcript in transcripts:
            whole = _units(spoken_words(transcript))
            self.parts.add(whole)
            self.parts.update(_units(spoken_words(each)) for each in sentences_of(transcript))
            for length in range(_SHORTEST_PART, _TELLING_RUN + 1):
                self.parts.update(_runs(whole, length))

    def overlaps(self, words: list[str]) -> bool:
        if not self.parts:
            return False
        sentence = _units(words)
        return sentence in self.parts or not self.parts.isdisjoint(_runs(sentence, _TELLING_RUN))


def language_model(
    files: Sequence[Path], tokenizer: Tokenizer, held_out: Iterable[str], named: Sequence[str] = ()
) -> TokenModel:
    """The sentences of the transcripts in `held_out` are left out, or they would flatter the model."""
    unwanted = HeldOutText(held_out)
    order = _ORDER_OF_LETTERS if len(tokenizer) <= _MOST_LETTERS else _ORDER_OF_PIECES
    text = TokenText(tokenizer, order)
    taken_out = 0
    for file in files:
        for paragraph in paragraphs(file) if file in map(Path, named) else _of_a_stray(file):
            for words in filter(None, map(spoken_words, sentences_of(paragraph))):
                if unwanted.overlaps(words):
                    taken_out += 1
                else:
                    text.add(words)
    _report(text, taken_out, files)
    ngrams = estimate(text.as_array(), text.end + 1, order, _MOST_NGRAMS)
    return TokenModel(ngrams, text.symbols, str(tokenizer.fingerprint))


def _of_a_stray(file: Path) -> Iterator[str]:
    """A file that was only found in a folder need not be text, whatever its name says."""
    try:
        yield from paragraphs(file)
    except UserError as error:
        logger.warning("%s is not read, or not to its end. %s", file, error)


def _units(words: list[str]) -> tuple[str, ...]:
    return tuple(mixed_units(" ".join(words).casefold()))


def _runs(units: tuple[str, ...], length: int) -> Iterator[tuple[str, ...]]:
    return (units[first : first + length] for first in range(len(units) - length + 1))


def _report(text: TokenText, taken_out: int, files: Sequence[Path]) -> None:
    if taken_out:
        logger.info("%s of the text are in the validation set too, and are left out.", counted(taken_out, "sentence"))
    if not text.words:
        raise UserError(f"No text is left in {some(list(map(str, files))) or 'that folder'}.")
    unspelt = text.unspelt.total()
    examples = some([word for word, _ in text.unspelt.most_common(6)], 5)
    if unspelt > _MOST_UNSPELT * text.words:
        raise UserError(f"The model cannot spell most of the text, such as {examples}. A new script needs `train`.")
    if unspelt:
        logger.warning(
            "The model cannot spell %s of the text, which are left out: %s", counted(unspelt, "word"), examples
        )
    if text.stride > 1:
        logger.warning(
            "The text is too long to count whole, so one sentence in %d is used, from all over.", text.stride
        )
    logger.info("The language model is of %s.", counted(text.sentences, "sentence"))
