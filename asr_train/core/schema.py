"""Turns plain mappings into config dataclasses, refusing whatever does not fit."""

import dataclasses
import math
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from asr_train.core.errors import UserError, suggest

T = TypeVar("T")
_hints = cache(get_type_hints)


@dataclasses.dataclass(frozen=True)
class Range:
    words: str
    low: float
    high: float = math.inf


def up_to(most: int, least: int = 1) -> Range:
    return Range(f"a whole number from {least} to {most:,}", least, most)


Count = Annotated[int, Range("a whole number, 1 or more", 1)]
Whole = Annotated[int, Range("a whole number, 0 or more", 0)]
Repeats = Annotated[int, up_to(1000)]  # of something that takes time or memory each, such as a layer
Width = Annotated[int, up_to(65_536)]
Size = Annotated[int, up_to(10**15)]
Positive = Annotated[float, Range("a number above 0", math.ulp(0))]
Factor = Annotated[float, Range("a number above 0, and at most 1e6", math.ulp(0), 1e6)]
NonNegative = Annotated[float, Range("a number, 0 or more", 0)]
Share = Annotated[float, Range("a number from 0 to 1", 0, 1)]
Fraction = Annotated[float, Range("a number from 0 to below 1", 0, math.nextafter(1, 0))]

_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


class _Mismatch(Exception):
    """The value is not of this type; another member of a union may still take it."""


def build(cls: type[T], values: Any, key: str = "") -> T:
    """An instance of the dataclass `cls`. `key` is where `values` stands in the config, for messages."""
    return _checked(cls, values, key)


def field_defaults(cls: Any) -> dict[str, Any]:
    """A dataclass's defaults as plain values. A field without a default is left out."""
    defaults = {}
    for field in dataclasses.fields(cls):
        value: Any = field.default
        if field.default_factory is not dataclasses.MISSING:
            value = field.default_factory()
        if dataclasses.is_dataclass(type(value)):
            defaults[field.name] = dataclasses.asdict(value)
        elif value is not dataclasses.MISSING:
            defaults[field.name] = value
    return defaults


def kinds_at(kind: Any, path: Sequence[str]) -> set[Any]:
    """The types that a setting's value may have, such as str or list, and those of its list's entries."""
    origin = get_origin(kind)
    parts = get_args(kind)
    if origin is Annotated:
        return kinds_at(parts[0], path)
    if origin in (Union, UnionType):
        return {each for member in parts for each in kinds_at(member, path)}
    if origin is list:
        if path:
            return kinds_at(parts[0], path)
        return kinds_at(parts[0], path) | {list}
    if origin is dict or dataclasses.is_dataclass(kind):
        if not path:
            return {dict}
        if origin:
            return kinds_at(parts[1], ())
        return kinds_at(_hints(kind).get(path[0]), path[1:])
    if path or kind is None:
        return set()
    return {kind}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping with dotted keys."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _checked(kind: Any, value: Any, key: str) -> Any:
    try:
        return _convert(kind, value, key)
    except _Mismatch:
        raise UserError(f"{key} is {value!r}, but must be {_describe(kind)}.") from None


def _convert(kind: Any, value: Any, key: str) -> Any:
    origin = get_origin(kind)
    parts = get_args(kind)
    if kind is Any:
        return value
    if origin is Annotated:
        number = _convert(parts[0], value, key)
        if parts[1].low <= number <= parts[1].high:
            return number
    elif origin in (Union, UnionType):
        for member in parts:
            try:
                return _convert(member, value, key)
            except _Mismatch:
                continue
    elif origin is Literal:
        if any(value == choice and type(value) is type(choice) for choice in parts):
            return value
    elif origin is list:
        if isinstance(value, list):
            return [_checked(parts[0], entry, f"{key}[{place}]") for place, entry in enumerate(value)]
    elif origin is dict:
        if isinstance(value, Mapping):
            return {str(name): _checked(parts[1], entry, f"{key}.{name}") for name, entry in value.items()}
    elif dataclasses.is_dataclass(kind):
        if isinstance(value, Mapping):
            return _instance(kind, value, f"{key}." if key else "")
    elif kind is float:
        if type(value) in (int, float) and abs(value) <= sys.float_info.max:
            return float(value)
    elif kind is str and type(value) is int:  # a folder named 2027
        return str(value)
    elif type(value) is kind:
        return value
    raise _Mismatch


def _instance(cls: Any, values: Mapping[str, Any], prefix: str) -> Any:
    hints = _hints(cls, include_extras=True)
    fields = {field.name: field for field in dataclasses.fields(cls)}
    for name in values:
        if name not in fields:
            raise UserError(f"Unknown key '{prefix}{name}'. {suggest(f'{prefix}{name}', (prefix + f for f in fields))}")
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"{prefix}{name} is missing. Set it to {_describe(hints[name])}.")
    return cls(**{name: _checked(hints[name], value, prefix + name) for name, value in values.items()})


def _describe(kind: Any) -> str:
    origin = get_origin(kind)
    parts = get_args(kind)
    if origin is Annotated:
        return str(parts[1].words)
    if origin in (Union, UnionType):
        return " or ".join(_describe(member) for member in parts)
    if origin is Literal:
        return " or ".join(repr(choice) for choice in parts)
    if origin is list:
        return "a list in brackets, such as [a,b]"
    return _WORDS.get(kind, "a mapping of keys to values")
