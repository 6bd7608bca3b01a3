"""The table of decoding methods. A method says which heads it needs, and builds its search from theirs.

This module imports no torch, so that the command line can list the methods at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from asr_train.search.hypothesis import Hypothesis

if TYPE_CHECKING:
    from asr_train.core.batch import Batch
    from asr_train.models.heads.base import Head, Search
    from asr_train.models.outputs import Encoded
    from asr_train.text.tokenizers import Tokenizer


class Method(NamedTuple):
    heads: tuple[str, ...]  # those that it needs, of which the first proposes the hypotheses; none means any head
    settings: tuple[str, ...]  # the `decoding` settings that it reads
    build: Callable[[Sequence[Head], Any, Tokenizer], Search]  # takes those heads and the DecodingConfig


def _greedy(heads: Sequence[Head], config: Any, tokenizer: Tokenizer) -> Search:
    return heads[0].greedy


def _beam_search(heads: Sequence[Head], config: Any, tokenizer: Tokenizer) -> Search:
    return heads[0].beam_search(config, tokenizer)


def _rescoring(heads: Sequence[Head], config: Any, tokenizer: Tokenizer) -> Search:
    """The second head scores the first one's hypotheses, and the weighted sum of both scores ranks them."""
    first_pass = heads[0].beam_search(config, tokenizer)
    weight = config.ctc_weight

    def search(encoded: Encoded, batch: Batch) -> list[list[Hypothesis]]:
        found = first_pass(encoded, batch)
        second_scores = heads[1].log_likelihoods(encoded, batch, [[each.tokens for each in row] for row in found])
        rescored = []
        for row, scores in zip(found, second_scores, strict=True):
            pairs = zip(row, scores, strict=True)
            mixed = [Hypothesis(each.tokens, weight * each.score + (1 - weight) * score) for each, score in pairs]
            rescored.append(sorted(mixed, key=lambda each: -each.score))
        return rescored

    return search


METHODS = {
    "greedy": Method((), ("chunk_ms",), _greedy),
    "ctc_greedy": Method(("ctc",), ("chunk_ms",), _greedy),
    "ctc_beam": Method(("ctc",), ("beam", "lm", "hotword_weight", "chunk_ms"), _beam_search),
    "transducer_beam": Method(("transducer",), ("beam", "lm", "hotword_weight", "chunk_ms"), _beam_search),
    "attention_beam": Method(("decoder",), ("beam", "length_penalty"), _beam_search),
    "rescoring": Method(("ctc", "decoder"), ("beam", "lm", "ctc_weight", "hotword_weight"), _rescoring),
}


def methods_with(setting: str) -> list[str]:
    return [name for name, method in METHODS.items() if setting in method.settings]


def heads_used(method: str, model_heads: Iterable[str]) -> tuple[str, ...]:
    """The names of the heads that a method decodes with. The first one proposes the hypotheses."""
    return METHODS[method].heads or tuple(model_heads)[:1]


def method_for(head: str, beam: bool = False) -> str:
    """The simplest method that decodes with this head alone, or the one that does so with a beam."""
    names = methods_with("beam") if beam else list(METHODS)
    return next(name for name in names if METHODS[name].heads == (head,))


def biased_method(head: str) -> str | None:
    """The method in which hotwords act on this head's search."""
    return next((name for name in methods_with("hotword_weight") if METHODS[name].heads == (head,)), None)
