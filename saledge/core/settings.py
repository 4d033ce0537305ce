"""Reading settings (recipes, targets, configs) into dataclasses, with errors that name the key.

Every model load runs this module. Importing pydantic and building its validator takes 98 ms of CPU
time against 0.1 ms here, 15% of a one-image `saledge predict`. msgspec takes 6 ms, but ignores
unknown keys in a dataclass, so a misspelt recipe key would silently take its default.
"""

import dataclasses
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, Union

from saledge.core.errors import InputError

T = TypeVar("T")


def read_text(path: Path) -> str:
    """The contents of a UTF-8 file, without its byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error


def read_table(path: Path) -> dict[str, Any]:
    """The contents of a JSON file, or of a TOML file under any other suffix."""
    # The parsers are imported on use: `saledge --help` imports this module and needs neither.
    import json

    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    parse = json.loads if path.suffix.lower() == ".json" else tomllib.loads
    try:
        table = parse(read_text(path))
    except ValueError as error:
        raise InputError(f"{path} is malformed: {error}") from error
    if not isinstance(table, dict):
        raise InputError(f"{path} must hold a table of keys and values, got {type(table).__name__}")
    return table


def parse_table(record_type: type[T], table: Mapping[str, Any], source: str) -> T:
    """Build the dataclass `record_type`. `source` names the table's source in errors."""
    fields = {field.name: field for field in dataclasses.fields(record_type)}  # type: ignore[arg-type]
    for key in sorted(table.keys() - fields.keys()):
        import difflib

        close_matches = difflib.get_close_matches(key, fields, n=1)
        hint = (
            f"did you mean {close_matches[0]!r}?"
            if close_matches
            else f"the keys are {', '.join(fields)}"
        )
        raise InputError(f"{source}: unknown key {key!r}; {hint}")
    for name, field in fields.items():
        if name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise InputError(f"{source}: the key {name!r} is missing")
    hints = typing.get_type_hints(record_type)
    return record_type(
        **{key: parse_value(hints[key], table[key], f"{source}: {key}") for key in table}
    )


def parse_value(hint: Any, value: Any, source: str) -> Any:
    """Check a decoded JSON or TOML `value` against a type `hint`, and convert it."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if origin in (Union, types.UnionType):
        return None if value is None else parse_value(arguments[0], value, source)
    if origin is Literal:
        if value in arguments:
            return value
        expected = "one of " + ", ".join(map(repr, arguments))
    elif origin is tuple:
        is_variadic = arguments[-1] is ...
        if isinstance(value, list | tuple) and (is_variadic or len(value) == len(arguments)):
            return tuple(
                parse_value(arguments[0 if is_variadic else index], item, source)
                for index, item in enumerate(value)
            )
        expected = "a list" if is_variadic else f"a list of {len(arguments)} values"
    elif origin is dict or dataclasses.is_dataclass(hint):
        if isinstance(value, Mapping) and origin is dict:
            return {key: parse_value(arguments[1], value[key], f"{source}.{key}") for key in value}
        if isinstance(value, Mapping):
            return parse_table(hint, value, source)
        expected = "a table"
    elif type(value) is hint or (hint is float and type(value) is int):
        return hint(value)
    else:
        expected = f"of type {hint.__name__}"
    raise InputError(f"{source} must be {expected}, got {value!r}")


def require_fields(
    record: Any, names: Iterable[str], is_valid: Callable[[Any], Any], requirement: str, owner: str
) -> None:
    """Raise "OWNER's NAME must be REQUIREMENT, got VALUE" for an invalid field. None is valid."""
    for name in names:
        value = getattr(record, name)
        if value is not None and not is_valid(value):
            raise InputError(f"{owner}'s {name} must be {requirement}, got {value!r}")
