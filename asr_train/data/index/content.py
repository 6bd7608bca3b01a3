"""Finds a transcript that is plainly not what was said, whatever format it came in."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from asr_train.core.errors import counted
from asr_train.core.terminal import quoted
from asr_train.core.utterance import Problem, Reason, Utterance
from asr_train.data.formats.roles import how_to_name
from asr_train.data.index.table import Index
from asr_train.text.languages import (
    LATIN,
    WIDELY_SPOKEN,
    language_code,
    language_of_texts,
    scripts_of_language,
    scripts_of_text,
)

HOW_TO_KEEP = "data.check_text=false trains on it as it is"

_CLOCK = r"\d{1,3}:\d\d(?::\d\d)?(?:[.,]\d{1,9})?"
_SECONDS = r"\d{1,6}\.\d{1,9}s?"
# Sounds such as [music] and <unk> are labels that many corpora mean to teach.
_SIGNS = {
    "times": (
        rf"(?:{_CLOCK}|{_SECONDS}) ?--?> ?(?:{_CLOCK}|{_SECONDS})|^{_SECONDS}\t{_SECONDS}\t|[\[<(]{_CLOCK}[\]>)]"
        rf"|(?:^|  ){_CLOCK}\n|\d:\d\d:\d\d[.,]\d{{3}}|\A0 \d{{5,9}} "
    ),
    "JSON": r"""\A(?:\[\s*["'{].*["'}]\s*\]|\{\s*["']\w+["']\s*:.*\})\Z""",
    "tags": (
        r"<\|[^<>|]{1,40}\|>|</(?:[ibucvp]|em|strong|font|span|div)>|<(?:asr_text|audio|br ?/?)>|\{\\\w|\x1b\["
        r"|&(?:amp|lt|gt|quot|apos|nbsp|[lr][lr]m|#\w{2,6});|\[BLANK_AUDIO\]"
    ),
    "a prompt's words": r"\A(?i:transcript(?:ion)?|transcribe (?:the|this) (?:\w+ ){0,3}(?:audio|speech|text)):",
    "a spreadsheet's error": r"\A#(?:NAME\?|VALUE!|REF!|DIV/0!|N/A)\Z",
    "the marks of a wrong encoding": r"[ÂÃ][\xa1-\xbf]|[\x80-\x84\x86-\x9f]|â€|\ufffd",
}
_NOT_SPEECH = re.compile("|".join(f"({pattern})" for pattern in _SIGNS.values()), re.DOTALL | re.MULTILINE)
_MAY_NOT_BE_SPEECH = re.compile(r"[>\[{:;#\tÂÃ€\x80-\x9f\ufffd]|\A0")  # which spares most rows the slower search
_FEWEST_LETTERS = 12  # since a name or a term may stand alone in its own script


def problems_of_text(utterance: Utterance) -> Iterator[Problem]:
    text = utterance.text
    if not text:
        return
    found = _MAY_NOT_BE_SPEECH.search(text) and _NOT_SPEECH.search(text)
    if found:
        what = list(_SIGNS)[(found.lastindex or 1) - 1]
        yield Problem(utterance.id, Reason.NOT_SPEECH, f"it has {what}: {quoted(found[0][:40])}; {HOW_TO_KEEP}")
    elif utterance.language and not (utterance.task or "").startswith("translate"):
        yield from _problems_of_script(utterance.id, text, utterance.language)


def _problems_of_script(key: str, text: str, language: str) -> Iterator[Problem]:
    """Latin letters may be meant, as in pinyin or a borrowed phrase. Another language's script is not."""
    usual = scripts_of_language(language)
    if not usual or len(text) < _FEWEST_LETTERS or (text.isascii() and LATIN in usual):
        return
    scripts = scripts_of_text(text)
    if scripts and scripts.isdisjoint(usual):
        detail = f"it is written in {' and '.join(sorted(scripts))}, and its language is {language}"
        if scripts == {LATIN}:
            yield Problem(key, Reason.ROMANISED, detail, unusable=False)
        else:
            yield Problem(key, Reason.OTHER_SCRIPT, f"{detail}; {HOW_TO_KEEP}")


def doubts_of_language(samples: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Compares the language that rows state with that of their texts, of which `samples` has some by language."""
    for stated, texts in samples.items():
        code = language_code(stated)
        is_in_its_script = scripts_of_text("".join(texts)) & scripts_of_language(stated)  # or each row is named
        if code in WIDELY_SPOKEN and is_in_its_script:
            written = language_of_texts(texts)
            if written in WIDELY_SPOKEN and written != code:
                yield (
                    f"The rows whose language is {stated} have text in {written}, such as {quoted(texts[0][:80])}. "
                    "Mend their language or, if they are translations, give them a target_language."
                )


def doubts_of_parts(index: Index) -> Iterator[str]:
    """Finds rows that have the same audio and different words, as parts of a recording do if their times are unread."""
    columns = index.columns
    rows = np.flatnonzero((columns["content"] != 0) & (columns["words"] > 0))
    audio = columns["content"] ^ columns["recording"]
    rows = rows[np.argsort(audio[rows], kind="stable")]
    differing = np.flatnonzero((np.diff(audio[rows]) == 0) & (np.diff(columns["sentence"][rows]) != 0))
    if len(differing):
        first, second = (index[row].id for row in rows[differing[0] :][:2].tolist())
        yield (
            f"{counted(len(differing), 'row')} give other words for the audio of an earlier one, as {second} does for "
            f"{first}. If they are parts of it, name their times with {how_to_name('start')}, and likewise the end."
        )
