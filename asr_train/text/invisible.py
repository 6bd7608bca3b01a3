"""Removes the characters that a reader cannot see, and that nobody speaks."""

import regex

JOINERS = "\u200c\u200d"  # the zero-width non-joiner and joiner

# Zero-width spaces, marks of direction, soft hyphens, byte-order marks, variation selectors and control characters.
# Mongolian's selectors, U+180B to U+180F, choose the forms of its letters.
_INVISIBLE = regex.compile(
    rf"[[\p{{Default_Ignorable_Code_Point}}\p{{Cc}}]--[\s\x1c-\x1f{JOINERS}\u180b-\u180f]]+", regex.VERSION1
)
# A joiner is part of the spelling beside an Indic virama, and where it changes whether two letters connect.
_VIRAMA = r"\p{Canonical_Combining_Class=Virama}"
_JOINS_NEXT = r"[\p{Joining_Type=D}\p{Joining_Type=L}]\p{Mn}*"
_JOINS_PREVIOUS = r"\p{Mn}*[\p{Joining_Type=D}\p{Joining_Type=R}]"
_JOINER = regex.compile(
    rf"(?<={_VIRAMA})(?P<kept>[{JOINERS}])[{JOINERS}]*"
    rf"|(?<=\p{{L}}\p{{M}}*)(?P<kept>[{JOINERS}])[{JOINERS}]*(?={_VIRAMA})"
    rf"|(?<={_JOINS_NEXT})(?P<kept>\u200c)[{JOINERS}]*(?={_JOINS_PREVIOUS})"
    rf"|[{JOINERS}]"
)
# Malayalam's chillus and Bengali's khanda ta were written with a joiner until they got code points of their own.
_LETTERS_WITH_A_JOINER = {
    "\u0d23\u0d4d\u200d": "\u0d7a",
    "\u0d28\u0d4d\u200d": "\u0d7b",
    "\u0d30\u0d4d\u200d": "\u0d7c",
    "\u0d32\u0d4d\u200d": "\u0d7d",
    "\u0d33\u0d4d\u200d": "\u0d7e",
    "\u0d15\u0d4d\u200d": "\u0d7f",
    "\u09a4\u09cd\u200d": "\u09ce",
}


def without_invisible(text: str) -> str:
    """The text as it looks. Joiners stay where they change the look of a word, as in Persian and Sinhala."""
    if text.isascii() and text.isprintable():
        return text
    text = _INVISIBLE.sub("", text)
    if not any(joiner in text for joiner in JOINERS):
        return text
    text = _JOINER.sub(r"\g<kept>", text)
    for sequence, letter in _LETTERS_WITH_A_JOINER.items():
        text = text.replace(sequence, letter)
    return text
