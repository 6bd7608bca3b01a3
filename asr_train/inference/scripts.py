"""Holds the transcripts of a model that cannot be told the language to that language's scripts.

All rows are first searched freely. Only those that stray are searched again, so the others cost nothing more.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from asr_train.core.batch import Batch
from asr_train.models.contract import Recogniser
from asr_train.models.detection import is_clearly_foreign
from asr_train.models.heads.base import Head
from asr_train.models.language import AUTO
from asr_train.models.outputs import Encoded
from asr_train.search.hypothesis import Hypothesis, SearchOptions


class _Ban(NamedTuple):
    tokens: tuple[int, ...]
    is_strict: bool  # otherwise it is lifted for speech that is clearly in the banned script


def search_in_script(
    model: Recogniser, head: Head, encoded: Encoded, batch: Batch, options: SearchOptions
) -> list[list[Hypothesis]]:
    """Each row's hypotheses, best first. A row's language binds them; the model's own is only a prior."""
    found = head.search(encoded, batch, options)
    if model.languages:
        return found
    strayed = defaultdict(list)
    for place, (row, hypotheses) in enumerate(zip(batch.rows, found, strict=True)):
        ban = _broken_ban(model, row.utterance.language, hypotheses)
        if ban:
            strayed[ban].append(place)
    for ban, places in strayed.items():
        part = encoded.select(places)
        rows = batch.select(places)
        restricted = head.search(part, rows, options._replace(banned=ban.tokens))
        stays_free = [False] * len(places)
        if not ban.is_strict:
            stays_free = _are_clearly_foreign(head, part, rows, [found[place] for place in places], restricted)
        for place, hypotheses, is_free in zip(places, restricted, stays_free, strict=True):
            if not is_free:
                found[place] = hypotheses
    return found


def _broken_ban(model: Recogniser, named: str | None, hypotheses: Sequence[Hypothesis]) -> _Ban | None:
    language = named or model.default_language
    if not language or language == AUTO:
        return None
    rule = model.script_rule
    foreign = rule.foreign_tokens(language)
    written = {token for hypothesis in hypotheses for token in hypothesis.tokens}
    if not written.isdisjoint(foreign):
        return _Ban(foreign, is_strict=bool(named))
    if rule.is_mostly_borrowed(language, hypotheses[0].tokens):
        return _Ban(rule.foreign_tokens(language, loan_words=False), is_strict=False)
    return None


def _are_clearly_foreign(
    head: Head, encoded: Encoded, batch: Batch, free: list[list[Hypothesis]], restricted: list[list[Hypothesis]]
) -> list[bool]:
    pairs = [[first[0].tokens, second[0].tokens] for first, second in zip(free, restricted, strict=True)]
    likelihoods = head.log_likelihoods(encoded, batch, pairs)
    return [
        is_clearly_foreign(of_free, of_restricted, len(tokens))
        for (tokens, _), (of_free, of_restricted) in zip(pairs, likelihoods, strict=True)
    ]
