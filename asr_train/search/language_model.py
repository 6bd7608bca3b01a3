"""Beam searches with an n-gram model over words, for CTC and for transducers."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from asr_train.search.beam import Beam, Choices, Path, Prefix
from asr_train.search.hypothesis import BeamSettings, Hypothesis
from asr_train.search.lexicon import Contexts, Lexicon, Node, Words
from asr_train.text.scripts import takes_no_space
from asr_train.text.tokenizers import Tokenizer

_THRESHOLD = 16.0  # a hypothesis goes on with a token only within this many nats of the best pair, or with a blank

_State = tuple[Words, Node, int]  # the words so far, the place in the next, and the last frame's class


class LexiconSearch(Lexicon):
    """For CTC. A score sums over the paths in the beam.

    Flashlight's own decoder lets a word's last token last one frame only, and fills a second with another word.
    """

    def __init__(self, config: BeamSettings, tokenizer: Tokenizer, blank: int) -> None:
        super().__init__(config, tokenizer)
        self.blank = blank

    def __call__(self, scores: Tensor) -> list[Hypothesis]:
        """[frames, classes] on the host -> hypotheses, best first."""
        contexts = self.new_contexts()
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
            _add(found, self.text(words), score + self.ending(words, contexts))
        return [
            Hypothesis(self.tokenizer.encode(text), found[text])
            for text in sorted(found, key=lambda text: -found[text])
        ]

    def _moves(self, state: _State, token: int, contexts: Contexts) -> Iterator[tuple[_State, float]]:
        """A class that lasts for another frame writes nothing."""
        if token == state[2]:
            yield state, 0.0
        else:
            for words, node, change in self.moves(*state[:2], token, contexts):
                yield (words, node, token), change


class _Spelt(NamedTuple):
    """Paths that agree in these have the same future, and are merged."""

    words: Words
    node: Node
    context: tuple[int, ...]  # the tokens that the predictor sees


class LexiconBeam(Beam):
    """For a transducer that writes at most one token a frame."""

    def __init__(self, lexicon: Lexicon, blank: int, context: int) -> None:
        super().__init__(blank, lexicon.config.beam, context=context)
        self.lexicon = lexicon
        self.contexts = lexicon.new_contexts()
        self.pieces = lexicon.tokenizer.pieces()
        self.states = [_Spelt((), lexicon.root, self.paths[0].prefix.context)]  # one for each path

    def choices(self, scores: Tensor) -> Iterator[Choices]:
        """The blank comes first, however unlikely it is: a path may have no other way on."""
        for own, quiet in zip(super().choices(scores), scores[:, self.blank].tolist(), strict=True):
            yield [(quiet, self.blank), *(each for each in own if each[1] != self.blank)]

    def read(self, choices: Sequence[Choices]) -> None:
        floor = self.paths[0].score + max(choices[0])[0] - _THRESHOLD
        options = []
        for path, state, ((quiet, _), *own) in zip(self.paths, self.states, choices, strict=True):
            options.append((path.score + quiet, state, path.prefix, self.blank, quiet))
            for gain, token in own:
                if path.score + gain < floor:
                    break
                if token not in state.node.children and token != self.lexicon.space:  # as most are; this saves time
                    continue
                for following, change in self._moves(state, token):
                    options.append((path.score + gain + change, following, path.prefix, token, gain))
        totals: dict[_Spelt, float] = {}
        likeliest: dict[_Spelt, tuple[Prefix, int, float]] = {}  # the way into each state, which gives the times
        for score, state, prefix, token, gain in sorted(options, key=lambda option: -option[0]):
            _add(totals, state, score)
            likeliest.setdefault(state, (prefix, token, gain))
        self.states = heapq.nlargest(self.size, totals, totals.__getitem__)
        self.paths = []
        for state in self.states:
            prefix, token, gain = likeliest[state]
            self.paths.append(Path(prefix if token == self.blank else self.longer(prefix, token, gain), totals[state]))
        self.frames += 1

    def hypotheses(self) -> list[Hypothesis]:
        lexicon = self.lexicon
        pairs = list(zip(self.states, self.paths, strict=True))
        totals: dict[str, float] = {}
        prefixes: dict[str, Prefix] = {}
        for state, path in [pair for pair in pairs if pair[0].node is lexicon.root] or pairs:
            _add(totals, text := lexicon.text(state.words), path.score + lexicon.ending(state.words, self.contexts))
            prefixes.setdefault(text, self._without_a_cut_word(path.prefix, state.node))
        return [
            Hypothesis(lexicon.tokenizer.encode(text), totals[text], emissions=prefixes[text].emissions())
            for text in sorted(totals, key=lambda text: -totals[text])
        ]

    @staticmethod
    def _without_a_cut_word(prefix: Prefix, node: Node) -> Prefix:
        for _ in range(node.depth):
            prefix = prefix.parent or prefix
        return prefix

    def _moves(self, state: _Spelt, token: int) -> Iterator[tuple[_Spelt, float]]:
        if not self._lacks_a_space(state, token):
            for words, node, change in self.lexicon.moves(state.words, state.node, token, self.contexts):
                yield _Spelt(words, node, (*state.context[1:], token)), change

    def _lacks_a_space(self, state: _Spelt, token: int) -> bool:
        """The predictor expects a space between two words, and their times need it."""
        space = self.lexicon.space
        last = state.context[-1]
        if state.node is not self.lexicon.root or not state.words or space in (None, last, token):
            return False
        return not (takes_no_space(self.pieces[last][-1:]) or takes_no_space(self.pieces[token][:1]))


def _add(scores: dict[Any, float], key: Any, score: float) -> None:
    """Of probabilities, in logs."""
    known = scores.get(key, -math.inf)
    if known > -math.inf:
        score = max(known, score) + math.log1p(math.exp(-abs(known - score)))
    scores[key] = score
