"""The names of languages and the scripts that they are written in, from Unicode's CLDR. Scripts go by ISO 15924."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache

from asr_train.text.scripts import mixed_units

LATIN = "Latn"
# Recognisers know these well, and tell them from each other. The commonest come first.
WIDELY_SPOKEN = ("en", "zh", "de", "es", "ru", "ko", "fr", "ja", "pt", "tr", "pl", "ar", "it", "hi", "nl", "id")

_FEWEST_UNITS = 30  # different words or Chinese characters, in a text whose language is told
_SURE_SHARE = 0.7

_NO_SCRIPT = ("Zyyy", "Zinh", "Zzzz")  # of what all scripts share, such as digits and accents
_COMPOUND_SCRIPTS = {
    "Hans": ("Hani", "Bopo"),
    "Hant": ("Hani", "Bopo"),
    "Jpan": ("Hani", "Hira", "Kana"),
    "Kore": ("Hang", "Hani"),
}


@cache
def language_code(language: str) -> str | None:
    """The usual code for a code, a locale or an English name: zh for zho, zh-CN or Chinese. None if it is unknown."""
    from babel.core import get_global

    name = language.strip("<|>").lower()
    code = _subtags(language_names().get(name, name))[0]
    code = _subtags(get_global("language_aliases").get(code, code))[0]
    if code != "und" and code in get_global("likely_subtags"):
        return code
    return None


@cache
def language_names() -> dict[str, str]:
    """The codes of spoken languages, by their English names in lower case."""
    from babel.core import Locale, get_global

    spoken = get_global("likely_subtags")
    return {name.lower(): code for code, name in Locale("en").languages.items() if code in spoken}


@cache
def scripts_of_language(language: str) -> frozenset[str]:
    """The scripts of a language, such as both of Serbian's; or the one that its name gives, as in sr-Cyrl."""
    from babel.core import get_global
    from babel.localedata import locale_identifiers

    code = language_code(language)
    if code is None:
        return frozenset()
    locales = [get_global("likely_subtags")[code]]
    locales += [each for each in locale_identifiers() if each.startswith(f"{code}_")]
    usual = {script for locale in locales for script in _script_subtags(locale)}
    scripts = usual.intersection(_script_subtags(language)) or usual
    return frozenset(part for script in scripts for part in _COMPOUND_SCRIPTS.get(script, [script]))


def language_of_texts(texts: Sequence[str]) -> str | None:
    """The language in which nearly all of these texts are written, if they are enough to tell."""
    if len({unit for text in texts for unit in mixed_units(text.lower())}) < _FEWEST_UNITS:
        return None
    import py3langid

    parts = [" ".join(texts[first::4]).lower() for first in range(min(len(texts), 4))]
    language, count = Counter(py3langid.classify(part)[0] for part in parts).most_common(1)[0]
    if count < _SURE_SHARE * len(parts):
        return None
    return language_code(language)


def scripts_of_text(text: Collection[str]) -> set[str]:
    """The scripts of these characters. Punctuation has none."""
    return {script for script in map(_script, set(text)) if script not in _NO_SCRIPT}


@cache
def _script(character: str) -> str:
    from fontTools.unicodedata import script

    if unicodedata.category(character)[0] not in "LMN":
        return _NO_SCRIPT[0]
    return str(script(character))


def _subtags(tag: str) -> list[str]:
    return tag.replace("-", "_").split("_")


def _script_subtags(tag: str) -> list[str]:
    return [each.title() for each in _subtags(tag)[1:] if len(each) == len(LATIN)]
