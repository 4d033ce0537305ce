"""The reader and writer of every file that carries a `format_version`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from saledge.core.errors import InputError, SaledgeError
from saledge.core.files import write_atomically
from saledge.core.settings import parse_table, read_table

T = TypeVar("T")
Table = dict[str, Any]
VERSION_KEY = "format_version"


@dataclass(frozen=True)
class FileFormat:
    """One kind of stored file. To change its schema, append a function to `migrations`."""

    mismatch_message: str = "has no valid format_version"
    """Follows the file's name in the error for a file of another kind."""
    required_keys: tuple[str, ...] = (VERSION_KEY,)
    """The keys that identify the kind. Where `format_version` is optional, it defaults to 1."""
    error_type: type[SaledgeError] = InputError
    migrations: tuple[Callable[[Table], Table], ...] = ()
    """The first converts a table from version 1 to 2, the second from 2 to 3, and so on."""

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def read_record(self, record_type: type[T], path: Path) -> T:
        """The dataclass `record_type`, from a JSON or TOML file of this or an earlier version."""
        try:
            table = read_table(path)
        except InputError as error:
            raise self.error_type(str(error)) from error
        return self.parse_record(record_type, table, str(path))

    def parse_record(self, record_type: type[T], table: Any, source: str) -> T:
        """The same from decoded JSON or TOML. `source` names the file in errors."""
        is_identified = isinstance(table, dict) and table.keys() >= set(self.required_keys)
        version = table.get(VERSION_KEY, 1) if is_identified else None
        if not isinstance(version, int) or version < 1:
            raise self.error_type(f"{source} {self.mismatch_message}")
        if version > self.version:
            raise self.error_type(
                f"{source} has format version {version}, and this release reads up to "
                f"{self.version}: upgrade saledge"
            )
        try:
            for migrate in self.migrations[version - 1 :]:
                table = migrate(table)
        except (AttributeError, KeyError, TypeError) as error:
            raise self.error_type(
                f"{source} is not valid in format version {version}: {error!r}"
            ) from error
        try:
            return parse_table(record_type, table | {VERSION_KEY: self.version}, source)
        except InputError as error:
            raise self.error_type(str(error)) from error

    def to_table(self, record: Any) -> Table:
        """A dataclass or a mapping as JSON values, with `format_version` first."""
        table = record if isinstance(record, Mapping) else asdict(record)
        return {VERSION_KEY: self.version, **table}

    def to_json(self, record: Any) -> str:
        return json.dumps(self.to_table(record), indent=2, allow_nan=False)

    def write_record(self, record: Any, path: Path) -> None:
        write_atomically(path, f"{self.to_json(record)}\n".encode())
