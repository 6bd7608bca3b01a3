"""Estimates an n-gram language model over words, with interpolated Kneser-Ney smoothing, as an ARPA file."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from asr_train.storage.outputs import Kind

ARPA = Kind("a language model", rb"\\data\\\n(?:ngram \d=\d+\n)+\n\\1-grams:\n-\d+\.\d{6}\t")
START = "<s>"
END = "</s>"
DISCOUNT = 0.75
NEVER = -99.0

Gram = tuple[str, ...]


def arpa_lines(sentences: Iterable[Sequence[str]], order: int) -> Iterator[str]:
    probabilities, backoffs = _estimate(_counts(sentences, order))
    tables = [sorted(gram for gram in probabilities if len(gram) == size) for size in range(1, order + 1)]
    yield "\\data\\\n"
    yield from (f"ngram {size}={len(table)}\n" for size, table in enumerate(tables, 1))
    for size, table in enumerate(tables, 1):
        yield f"\n\\{size}-grams:\n"
        for gram in table:
            score = NEVER
            if probabilities[gram]:
                score = math.log10(probabilities[gram])
            columns = [f"{score:.6f}", " ".join(gram)]
            if gram in backoffs:
                columns.append(f"{math.log10(backoffs[gram]):.6f}")
            yield "\t".join(columns) + "\n"
    yield "\n\\end\\\n"


def _counts(sentences: Iterable[Sequence[str]], order: int) -> list[Counter[Gram]]:
    """One table of counts per order, starting with unigrams.

    Lower orders hold Kneser-Ney continuation counts: the number of distinct words that precede the n-gram. An n-gram
    that starts a sentence has no preceding word, so it keeps its raw count.
    """
    counts: list[Counter[Gram]] = [Counter() for _ in range(order + 1)]
    for sentence in sentences:
        words = (START, *sentence, END)
        for end in range(2, len(words) + 1):
            gram = words[max(0, end - order) : end]
            counts[len(gram)][gram] += 1
    for size in range(order, 1, -1):
        counts[size - 1].update(gram[1:] for gram in counts[size])
    return counts[1:]


def _estimate(counts: list[Counter[Gram]]) -> tuple[dict[Gram, float], dict[Gram, float]]:
    """The probability of each n-gram, and the back-off weight of each context."""
    probabilities: dict[Gram, float] = {(): 1 / (len(counts[0]) + 1)}  # uniform over the words and <unk>
    backoffs: dict[Gram, float] = {}
    for table in counts:
        totals = Counter[Gram]()
        kinds = Counter(gram[:-1] for gram in table)
        for gram, count in table.items():
            totals[gram[:-1]] += count
        backoffs |= {context: DISCOUNT * kinds[context] / total for context, total in totals.items()}
        for gram, count in table.items():
            probabilities[gram] = (count - DISCOUNT) / totals[gram[:-1]] + backoffs[gram[:-1]] * probabilities[gram[1:]]
    probabilities[("<unk>",)] = backoffs[()] * probabilities[()]
    probabilities[(START,)] = 0.0
    return probabilities, backoffs
