"""Finds a transcript that is plainly not what was said, whatever format it came in."""

import re
from collections.abc import Iterator, Mapping, Sequence

from asr_train.core.terminal import quoted
from asr_train.core.utterance import Problem, Reason, Utterance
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
_NOT_SPEECH = re.compile(
    rf"(?P<times>(?:{_CLOCK}|{_SECONDS}) ?--?> ?\d|^{_SECONDS}\t{_SECONDS}\t|[\[<]{_CLOCK}[\]>]|^{_CLOCK}\n"
    r"|\d:\d\d:\d\d[.,]\d{3})"
    r"|(?P<JSON>\A(?:\[\s*[\"'{].*[\"'}]\s*\]|\{\s*[\"']\w+[\"']\s*:.*\})\Z)"
    r"|(?P<tags><\|[^<>|]{1,40}\|>|</\w{1,20}>|<(?:asr_text|audio|br ?/?)>|\{\\\w|\x1b\["
    r"|&(?:amp|lt|gt|quot|apos|nbsp|[lr][lr]m|#\w{2,6});)"
    r"|(?P<prompt>\A(?i:transcript(?:ion)?|assistant|transcribe (?:the|this) (?:\w+ ){0,3}(?:audio|speech|text)):)"
    r"|(?P<encoding>[ÂÃ][\x80-\xbf]|â€|\ufffd)",
    re.DOTALL | re.MULTILINE,
)
_MAY_NOT_BE_SPEECH = re.compile(r"[>\[{:;\tÂÃ€\ufffd]")  # which spares most rows the slower search
_WHAT = {"prompt": "a prompt's words", "encoding": "the marks of a wrong encoding"}
_FEWEST_LETTERS = 12  # since a name or a term may stand alone in its own script


def problems_of_text(utterance: Utterance) -> Iterator[Problem]:
    text = utterance.text
    if not text:
        return
    found = _MAY_NOT_BE_SPEECH.search(text) and _NOT_SPEECH.search(text)
    if found:
        what = _WHAT.get(str(found.lastgroup), found.lastgroup)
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
