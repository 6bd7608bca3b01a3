"""Finds a locale such as pt-BR among those that a model names. Exported programs have a copy of this."""

from collections.abc import Collection


def closest_locale(names: Collection[str], wanted: str) -> str | None:
    """The name of this locale, or else of its language, or else the first with another region."""
    locale = wanted.replace("_", "-").lower()
    language = locale.partition("-")[0]
    exact = [name for each in (locale, language) for name in names if name.lower() == each]
    related = [name for name in names if name.partition("-")[0] == language]
    return next(iter(exact + related), None)
