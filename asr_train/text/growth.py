"""Changes a starting model's tokenizer to suit the transcripts: their case, and longer tokens for their script.

A model can write only so many tokens a second: CTC needs a frame for each, and Whisper has 448 for half a minute.
"""

import json
import re
import unicodedata
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from statistics import median
from typing import NamedTuple

from asr_train.core.errors import import_extra
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer, byte_names
from asr_train.text.scripts import is_a_word
from asr_train.text.tokenizers import Tokenizer

Merge = tuple[str, str]

_TOKENS_A_LETTER = 1.5  # above which a script is mostly spelt in bytes
_RATE = 7.5  # tokens a second: what Whisper's runtimes allow, and what leaves room within 12.5 frames
_MOST_MERGES = 1_000
_FEWEST_USES = 5  # of a token that is worth learning
_LEAST_SHARE = 0.002  # of a text's characters, which a block of Unicode needs in order to count as its script
_BLOCK = 64  # characters that differ only in their last byte
_SPARE = re.compile("Ġ[A-Za-z]{5,}")  # a word that shorter tokens can spell too


class Speech(NamedTuple):
    text: str
    seconds: float
    language: str | None = None


def in_the_case_of(tokenizer: Tokenizer, sample: Sequence[Speech]) -> Tokenizer:
    """The tokenizer, in the other case if it has letters of only one and most of the sample's are of the other."""
    letters = "".join(piece for piece in tokenizer.pieces() if len(piece) == 1)
    if not (letters.isupper() or letters.islower()):
        return tokenizer
    uses = Counter(character for speech in sample for character in speech.text)
    if sum(uses[each] for each in set(letters.swapcase())) > sum(uses[each] for each in set(letters)):
        return tokenizer.in_other_case()
    return tokenizer


def with_merges(tokenizer: PretrainedTokenizer, new: Collection[str], sample: Sequence[Speech]) -> PretrainedTokenizer:
    """A copy with further tokens that join the `new` characters, if the speech that has them is too fast without."""
    letters = set(filter(_is_letter, new))
    sample = [speech for speech in sample if not letters.isdisjoint(speech.text)]
    if not sample:
        return tokenizer
    description = tokenizer.description()
    if description.get("model", {}).get("type") != "BPE":
        return tokenizer
    model = description["model"]
    if "▁" in model["vocab"]:
        letters.add(" ")
    merges = [_renamed(merge, {" ": "▁"}) for merge in _learn_merges(tokenizer, letters, sample)]
    if not merges:
        return tokenizer
    for name in _new_names(merges, model["vocab"]):
        model["vocab"][name] = len(model["vocab"])
    model["merges"] += merges
    return tokenizer.rebuilt(description)


def with_scripts(tokenizer: PretrainedTokenizer, samples: Iterable[Sequence[Speech]]) -> PretrainedTokenizer:
    """Whisper's tokenizer, with tokens for the letters of each language that it spells in more bytes than fit.

    They take the places of its rarest words. The size stays, since every runtime tells Whisper's special tokens and
    timestamps by their numbers. `samples` has one for each corpus.
    """
    languages: dict[tuple[int, str | None], list[Speech]] = defaultdict(list)
    for corpus, speeches in enumerate(samples):
        for speech in speeches:
            languages[corpus, speech.language].append(speech)
    used: set[int] = set()
    sample = []
    for speeches in languages.values():
        targets = [tokenizer.encode(speech.text) for speech in speeches]
        used.update(*targets)
        rate = median(len(target) / speech.seconds for target, speech in zip(targets, speeches, strict=True))
        is_in_bytes = sum(map(len, targets)) > _TOKENS_A_LETTER * sum(_letters_in(speech.text) for speech in speeches)
        if is_in_bytes and rate > _RATE:
            sample += speeches
    characters = _script(speech.text for speech in sample)
    if not characters:
        return tokenizer
    of_bytes = [merge for character in sorted(characters) for merge in _byte_merges(character)]
    by_character = _with_first_merges(tokenizer, of_bytes, used)
    if by_character is None:
        return tokenizer
    names = {character: _in_bytes(character) for character in [" ", *characters]}
    letters = {" ", *filter(_is_letter, characters)}
    of_letters = [_renamed(merge, names) for merge in _learn_merges(by_character, letters, sample)]
    return _with_first_merges(tokenizer, of_bytes + of_letters, used) or by_character


def _learn_merges(tokenizer: PretrainedTokenizer, letters: set[str], sample: Sequence[Speech]) -> list[Merge]:
    """The commonest merges of these letters, which have a token each: as few as bring the sample down to the rate."""
    surplus = sum(len(tokenizer.encode(speech.text)) - _RATE * speech.seconds for speech in sample)
    if surplus <= 0:
        return []
    runs: Counter[str] = Counter()
    for speech in sample:
        for word in tokenizer.literal.words(f" {speech.text}"):
            runs.update("".join(run) for is_new, run in groupby(word, letters.__contains__) if is_new)
    library = import_extra("tokenizers", "pretrained")
    learner = library.Tokenizer(library.models.BPE())
    size = len(letters) + _MOST_MERGES
    trainer = library.trainers.BpeTrainer(vocab_size=size, min_frequency=_FEWEST_USES, show_progress=False)
    learner.train_from_iterator(runs.elements(), trainer)
    learnt = json.loads(learner.to_str())["model"]
    merges = [(first, second) for first, second in learnt["merges"]]

    def saved_by(count: int) -> int:
        model = library.models.BPE(learnt["vocab"], merges[:count])
        return sum(uses * (len(run) - len(model.tokenize(run))) for run, uses in runs.items())

    return merges[: bisect_left(range(len(merges)), surplus, key=saved_by)]


def _with_first_merges(
    tokenizer: PretrainedTokenizer, merges: list[Merge], used: set[int]
) -> PretrainedTokenizer | None:
    """A copy of the same size that makes these merges before its own. None if it has too few tokens to spare."""
    description = tokenizer.description()
    model = description["model"]
    vocabulary = model["vocab"]
    own = [(first, second) for first, second in model["merges"]]
    parts = {part for merge in own for part in merge}
    spare = [name for name, token in vocabulary.items() if _SPARE.fullmatch(name) and token not in used]
    rarest = sorted(set(spare) - parts, key=vocabulary.get, reverse=True)
    names = _new_names(merges, vocabulary)
    if len(names) > len(rarest):
        return None
    for name, given_up in zip(names, rarest, strict=False):
        vocabulary[name] = vocabulary.pop(given_up)
    model["merges"] = [merge for merge in dict.fromkeys(merges + own) if "".join(merge) in vocabulary]
    return tokenizer.rebuilt(description)


def _letters_in(text: str) -> int:
    """Its length, in which a Chinese or Japanese character counts as three letters."""
    return len(text) + 2 * sum(map(is_a_word, text))


def _script(texts: Iterable[str]) -> set[str]:
    """The characters of several bytes in those blocks of Unicode that many of the texts' letters come from."""
    uses = Counter(character for text in texts for character in text)
    by_block: Counter[int] = Counter()
    for character in filter(_is_letter, uses):
        by_block[ord(character) // _BLOCK] += uses[character]
    least = _LEAST_SHARE * uses.total()
    return {each for each in uses if not each.isascii() and by_block[ord(each) // _BLOCK] >= least}


def _byte_merges(character: str) -> list[Merge]:
    name = _in_bytes(character)
    return [(name[:place], name[place]) for place in range(1, len(name))]


def _in_bytes(character: str) -> str:
    return "".join(byte_names()[byte] for byte in character.encode())


def _renamed(merge: Merge, names: dict[str, str]) -> Merge:
    """The merge with its characters as the vocabulary writes them."""
    table = str.maketrans(names)
    return merge[0].translate(table), merge[1].translate(table)


def _new_names(merges: list[Merge], vocabulary: dict[str, int]) -> list[str]:
    return [name for name in dict.fromkeys(map("".join, merges)) if name not in vocabulary]


def _is_letter(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"
