"""The words of an n-gram model as a tree of spellings, with the scores that KenLM gives them."""

import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from asr_train.core.errors import UserError, import_extra, some
from asr_train.core.terminal import hidden_library_output
from asr_train.data.formats.text_files import lines
from asr_train.search.hotwords import START, Match, hotwords_of
from asr_train.search.hypothesis import BeamSettings
from asr_train.text import arpa
from asr_train.text.scripts import join, words_of
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_LN_10 = math.log(10)  # ARPA's scores are to base 10


@dataclass(eq=False, slots=True)
class Node:
    """In the tree of spellings."""

    depth: int = 0  # in tokens
    children: dict[int, "Node"] = field(default_factory=dict)
    words: list[int] = field(default_factory=list)  # that end here
    outlook: float = -math.inf  # look-ahead: the best weighted unigram score of any word below this node


class _Context(NamedTuple):
    """After some words."""

    state: Any  # KenLM's
    match: Match
    gain: float  # for the last word, from the language model and the hotwords


Words = tuple[int, ...]
Contexts = dict[Words, _Context]  # those that the search of one clip has met


class Lexicon:
    """Only the language model's words and the hotwords can be written."""

    def __init__(self, config: BeamSettings, tokenizer: Tokenizer) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.weight = config.lm_weight * _LN_10
        self.words = ["<unk>", *_spellable_words(Path(str(config.lm)), tokenizer)]
        self.hotwords, known = hotwords_of(config, tokenizer), len(self.words)
        hot = {word for phrase in self.hotwords.spellings for word in words_of(phrase)} if self.hotwords else set()
        self.words += sorted(hot.difference(self.words))
        self.lm = _open_kenlm(Path(str(config.lm)), self.words)
        self.space = tokenizer.pieces().index(" ") if tokenizer.encode("") != tokenizer.encode(" ") else None
        self.root, start = Node(outlook=0.0), self.lm.start(True)
        unigrams = [self.lm.score(start, number)[1] for number in range(1, known)]
        self.known, self.rarest = known, min(unigrams)  # a hotword that the model lacks counts as its rarest word
        unigrams += [self.rarest] * (len(self.words) - known)
        for number, (word, unigram) in enumerate(zip(self.words[1:], unigrams, strict=True), 1):
            node = self.root
            score = self.weight * unigram
            score += self.hotwords.worth(word) if self.hotwords and word in hot else 0
            for token in tokenizer.encode(word):
                node = node.children.setdefault(token, Node(node.depth + 1))
                node.outlook = max(node.outlook, score)
            node.words.append(number)

    def new_contexts(self) -> Contexts:
        return {(): _Context(self.lm.start(False), START, 0.0)}

    def moves(self, words: Words, node: Node, token: int, contexts: Contexts) -> Iterator[tuple[Words, Node, float]]:
        """Where writing `token` may lead, each with the change in the language model's score."""
        if node is self.root and token == self.space:
            yield words, node, 0.0
        elif child := node.children.get(token):
            if child.children:
                yield words, child, child.outlook - node.outlook
            for word in child.words:
                longer = (*words, word)
                if longer not in contexts:
                    contexts[longer] = self._after(contexts[words], word)
                yield longer, self.root, contexts[longer].gain - node.outlook

    def ending(self, words: Words, contexts: Contexts) -> float:
        """The change in the score if nothing follows."""
        state, match, _ = contexts[words]
        return float(self.weight * self.lm.finish(state)[1] + match.earned - match.bonus)

    def text(self, words: Words) -> str:
        return join([self.words[number] for number in words])

    def _after(self, before: _Context, word: int) -> _Context:
        state, score = self.lm.score(before.state, word)
        match = self.hotwords.after_word(before.match, self.words[word]) if self.hotwords else START
        gain = self.weight * (score if word < self.known else self.rarest) + self.config.word_bonus
        return _Context(state, match, gain + match.bonus - before.match.bonus)


def _open_kenlm(path: Path, words: list[str]) -> Any:
    """A large file takes long to copy, so only one that KenLM refuses is tidied."""
    dictionary = import_extra("flashlight.lib.text.dictionary", "lm").Dictionary(words)
    kenlm = import_extra("flashlight.lib.text.decoder.kenlm", "lm").KenLM
    with suppress(RuntimeError), hidden_library_output():
        return kenlm(str(path), dictionary)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".arpa") as tidy:
        tidy.writelines(arpa.tidy_lines(line for _, line in lines(path)))
        tidy.flush()
        try:
            with hidden_library_output():
                return kenlm(tidy.name, dictionary)
        except RuntimeError as error:
            raise UserError(f"Cannot read {path} as an ARPA file: {str(error).splitlines()[-1]}") from error


def _spellable_words(path: Path, tokenizer: Tokenizer) -> list[str]:
    words = arpa.vocabulary(line for _, line in lines(path))
    if not words:
        raise UserError(f"{path} is not a language model in ARPA's text format. `asr-train ngram` makes one.")
    foreign = [word for word in words if tokenizer.unknown(word) or not tokenizer.encode(word)]
    if len(foreign) == len(words):
        raise UserError(f"The model can spell no word of {path}, such as {some(foreign)}. Check their letter case.")
    if foreign:
        logger.warning(
            "The model cannot spell %d words of %s, and never writes them: %s", len(foreign), path, some(foreign)
        )
    return sorted(set(words).difference(foreign))
