"""N-gram language models over words as ARPA files: estimating one, and reading those of other tools."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile, takewhile

import numpy as np

from asr_train.storage.outputs import Kind
from asr_train.text.ngrams import NgramModel, estimate

ARPA = Kind("a language model", rb"\\data\\\n(?:ngram \d=\d+\n)+\n\\1-grams:\n-\d+\.\d{6}\t")
START = "<s>"
END = "</s>"
NEVER = -99.0
LN_10 = math.log(10)  # ARPA's scores are to base 10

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
    """The file of a model that is estimated from the sentences."""
    marked = [word for sentence in sentences for word in (START, *sentence, END)]
    words = ["<unk>", *sorted(set(marked).difference(_NOT_WORDS[:3])), START, END]
    numbers = {word: number for number, word in enumerate(words)}
    return lines_of(estimate(np.array([numbers[word] for word in marked]), len(words), order), words)


def lines_of(model: NgramModel, words: Sequence[str]) -> Iterator[str]:
    """The file of a model whose symbols are these words."""
    yield "\\data\\\n"
    yield from (f"ngram {size}={len(level.keys)}\n" for size, level in enumerate(model.levels, 1))
    grams = [""]
    for size, level in enumerate(model.levels, 1):
        yield f"\n\\{size}-grams:\n"
        grams = [f"{grams[key // len(words)]} {words[key % len(words)]}".lstrip() for key in level.keys.tolist()]
        for gram, score, backoff in zip(grams, level.scores.tolist(), level.backoffs.tolist(), strict=True):
            columns = [f"{max(score / LN_10, NEVER):.6f}", gram]
            if backoff:
                columns.append(f"{backoff / LN_10:.6f}")
            yield "\t".join(columns) + "\n"
    yield "\n\\end\\\n"
