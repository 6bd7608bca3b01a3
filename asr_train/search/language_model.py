"""CTC beam search with an n-gram model over words, which KenLM scores."""

import heapq
import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from asr_train.core.errors import UserError, import_extra, some
from asr_train.data.manifests.text_files import lines
from asr_train.search.hotwords import START, Match, hotwords_of
from asr_train.search.hypothesis import BeamSettings, Hypothesis
from asr_train.text import arpa
from asr_train.text.scripts import join, words_of
from asr_train.text.tokenizers import Tokenizer

logger = logging.getLogger(__name__)

_LN_10 = math.log(10)  # ARPA's scores are to base 10
_THRESHOLD = 16.0  # a hypothesis goes on with a token only within this many nats of the best pair, or with a blank


@dataclass(eq=False, slots=True)
class _Node:
    """In the tree of spellings."""

    children: dict[int, "_Node"] = field(default_factory=dict)
    words: list[int] = field(default_factory=list)  # that end here
    outlook: float = -math.inf  # look-ahead: the best weighted unigram score of any word below this node


class _Context(NamedTuple):
    """After some words."""

    state: Any  # KenLM's
    match: Match
    gain: float  # for the last word, from the language model and the hotwords


_State = tuple[tuple[int, ...], _Node, int]  # the words so far, the place in the next, and the last frame's class


class LexiconSearch:
    """Only the language model's words and the hotwords can be written. A score sums over the paths in the beam.

    Flashlight's own decoder lets a word's last token last one frame only, and fills a second with another word.
    """

    def __init__(self, config: BeamSettings, tokenizer: Tokenizer, blank: int) -> None:
        self.config, self.tokenizer, self.blank, self.weight = config, tokenizer, blank, config.lm_weight * _LN_10
        self.words = ["<unk>", *_spellable_words(Path(str(config.lm)), tokenizer)]
        self.hotwords, known = hotwords_of(config, tokenizer), len(self.words)
        hot = {word for phrase in self.hotwords.spellings for word in words_of(phrase)} if self.hotwords else set()
        self.words += sorted(hot.difference(self.words))
        self.lm = _open_kenlm(Path(str(config.lm)), self.words)
        self.space = tokenizer.pieces().index(" ") if tokenizer.encode("") != tokenizer.encode(" ") else None
        self.root, start = _Node(outlook=0.0), self.lm.start(True)
        unigrams = [self.lm.score(start, number)[1] for number in range(1, known)]
        self.known, self.rarest = known, min(unigrams)  # a hotword that the model lacks counts as its rarest word
        unigrams += [self.rarest] * (len(self.words) - known)
        for number, (word, unigram) in enumerate(zip(self.words[1:], unigrams, strict=True), 1):
            node, score = self.root, self.weight * unigram
            score += self.hotwords.worth(word) if self.hotwords and word in hot else 0
            for token in tokenizer.encode(word):
                node = node.children.setdefault(token, _Node())
                node.outlook = max(node.outlook, score)
            node.words.append(number)

    def __call__(self, scores: Tensor) -> list[Hypothesis]:
        """[frames, classes] on the host -> hypotheses, best first."""
        contexts: dict[tuple[int, ...], _Context] = {(): _Context(self.lm.start(False), START, 0.0)}
        beam: dict[_State, float] = {((), self.root, self.blank): 0.0}
        top = scores.topk(min(self.config.beam + 1, scores.shape[1]))
        for gains, tokens, quiet in zip(
            top.values.tolist(), top.indices.tolist(), scores[:, self.blank].tolist(), strict=True
        ):
            grown: dict[_State, float] = {}
            floor = max(beam.values()) + gains[0] - _THRESHOLD
            for state, so_far in beam.items():
                _add(grown, (*state[:2], self.blank), so_far + quiet)
                for token, gain in zip(tokens, gains, strict=True):
                    if so_far + gain < floor:
                        break
                    for following, change in self._moves(state, token, contexts) if token != self.blank else ():
                        _add(grown, following, so_far + gain + change)
            beam = dict(heapq.nlargest(self.config.beam, grown.items(), key=lambda item: item[1]))
        found: dict[str, float] = {}
        whole = {state: score for state, score in beam.items() if state[1] is self.root}
        for (words, _, _), score in (whole or beam).items():  # or else a word that is cut off is left out
            lm_state, match, _ = contexts[words]
            ending = self.weight * self.lm.finish(lm_state)[1] + match.earned - match.bonus
            _add(found, join([self.words[number] for number in words]), score + ending)
        return [
            Hypothesis(self.tokenizer.encode(text), found[text])
            for text in sorted(found, key=lambda text: -found[text])
        ]

    def _moves(
        self, state: _State, token: int, contexts: dict[tuple[int, ...], _Context]
    ) -> Iterator[tuple[_State, float]]:
        """Where a frame of `token` may lead, each with the change in the language model's score."""
        words, node, last = state
        if token == last or (node is self.root and token == self.space):
            yield (words, node, token), 0.0
        elif child := node.children.get(token):
            if child.children:
                yield (words, child, token), child.outlook - node.outlook
            for word in child.words:
                if (longer := (*words, word)) not in contexts:
                    contexts[longer] = self._after(contexts[words], word)
                yield (longer, self.root, token), contexts[longer].gain - node.outlook

    def _after(self, before: _Context, word: int) -> _Context:
        state, score = self.lm.score(before.state, word)
        match = self.hotwords.after_word(before.match, self.words[word]) if self.hotwords else START
        gain = self.weight * (score if word < self.known else self.rarest) + self.config.word_bonus
        return _Context(state, match, gain + match.bonus - before.match.bonus)


def _add(scores: dict[Any, float], key: Any, score: float) -> None:
    """Of probabilities, in logs."""
    if (known := scores.get(key, -math.inf)) > -math.inf:
        score = max(known, score) + math.log1p(math.exp(-abs(known - score)))
    scores[key] = score


def _open_kenlm(path: Path, words: list[str]) -> Any:
    """A large file takes long to copy, so only one that KenLM refuses is tidied."""
    dictionary = import_extra("flashlight.lib.text.dictionary", "lm").Dictionary(words)
    kenlm = import_extra("flashlight.lib.text.decoder.kenlm", "lm").KenLM
    with suppress(RuntimeError):
        return kenlm(str(path), dictionary)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".arpa") as tidy:
        tidy.writelines(arpa.tidy_lines(line for _, line in lines(path)))
        tidy.flush()
        try:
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
