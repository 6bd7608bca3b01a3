"""N-gram language models over words as ARPA files: estimating one, and reading those of other tools."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, takewhile

from asr_train.storage.outputs import Kind

ARPA = Kind("a language model", rb"\\data\\\n(?:ngram \d=\d+\n)+\n\\1-grams:\n-\d+\.\d{6}\t")
START = "<s>"
END = "</s>"
DISCOUNT = 0.75
NEVER = -99.0

Gram = tuple[str, ...]

_HEADING = re.compile(r"\\(\d+)-grams:")
_NOT_WORDS = ("<s>", "</s>", "<unk>", "<UNK>")


def tidy_lines(lines: Iterable[str]) -> Iterator[str]:
    """The lines of a file as KenLM insists on them: without a preamble, and with tabs between the columns.

    `lines` are stripped, and not empty.
    """
    order = 0
    for line in dropwhile(lambda line: line != "\\data\\", lines):
        heading = _HEADING.fullmatch(line)
        if heading:
            order = int(heading[1])
            yield f"\n{line}\n"
        elif line == "\\end\\":
            yield f"\n{line}\n"
            return
        elif order:
            score, *rest = re.split(r"[ \t]+", line)
            yield "\t".join([score, " ".join(rest[:order]), *rest[order:]]) + "\n"
        else:
            yield re.sub(r"\s*=\s*", "=", " ".join(line.split())) + "\n"


def vocabulary(lines: Iterable[str]) -> list[str]:
    """The words among the unigrams."""
    tidy = dropwhile(lambda line: line != "\n\\1-grams:\n", tidy_lines(lines))
    next(tidy, None)
    words = (line.rstrip("\n").split("\t")[1] for line in takewhile(lambda line: line[0] != "\n", tidy))
    return [word for word in words if word not in _NOT_WORDS]


def arpa_lines(sentences: Iterable[Sequence[str]], order: int) -> Iterator[str]:
    """The file of a model that is estimated from the sentences, with interpolated Kneser-Ney smoothing."""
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
