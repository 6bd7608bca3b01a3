"""The decoding methods, and which heads each one uses.

This module imports no torch, so that the command line can list the methods at once.
"""

from collections.abc import Iterable
from typing import NamedTuple


class Method(NamedTuple):
    # The first head searches, and a second one rescores what that finds. None at all means the model's first head.
    heads: tuple[str, ...]
    settings: tuple[str, ...]  # the `decoding` settings that it reads


METHODS = {
    "greedy": Method((), ("chunk_ms",)),
    "ctc_greedy": Method(("ctc",), ("chunk_ms",)),
    "ctc_beam": Method(("ctc",), ("beam", "lm", "hotword_weight", "chunk_ms")),
    "transducer_beam": Method(("transducer",), ("beam", "lm", "hotword_weight", "chunk_ms")),
    "attention_beam": Method(("decoder",), ("beam", "length_penalty", "hotword_weight")),
    "rescoring": Method(("ctc", "decoder"), ("beam", "lm", "ctc_weight", "hotword_weight")),
}


def methods_with(setting: str) -> list[str]:
    """The names of the methods that read this setting."""
    return [name for name, method in METHODS.items() if setting in method.settings]


def heads_used(method: str, model_heads: Iterable[str]) -> tuple[str, ...]:
    """The names of the heads that a method decodes with. The first one proposes the hypotheses."""
    return METHODS[method].heads or tuple(model_heads)[:1]


def method_for(head: str) -> str:
    """The simplest method that decodes with this head alone."""
    return next(name for name in METHODS if METHODS[name].heads == (head,))


def biased_method(head: str) -> str | None:
    """The method in which hotwords act on this head's search."""
    return next((name for name in methods_with("hotword_weight") if METHODS[name].heads == (head,)), None)
