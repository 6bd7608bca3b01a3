"""Reads ARPA files as other tools write them: with a preamble, spaces for tabs, or spaces at the ends of lines."""

import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile, takewhile

_HEADING = re.compile(r"\\(\d+)-grams:")
_NOT_WORDS = ("<s>", "</s>", "<unk>", "<UNK>")


def tidy_lines(lines: Iterable[str]) -> Iterator[str]:
    """The lines of a file as KenLM insists on them. `lines` are stripped, and not empty."""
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
