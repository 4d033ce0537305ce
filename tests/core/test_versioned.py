from dataclasses import dataclass

import pytest

from saledge.core.errors import ModelError
from saledge.core.versioned import FileFormat


def rename_timeout(table):
    return {"timeout_s": table["timeout"]}


def convert_timeout_to_ms(table):
    return {"timeout_ms": 1000 * table["timeout_s"]}


FORMAT = FileFormat(
    "is not a settings file",
    error_type=ModelError,
    migrations=(rename_timeout, convert_timeout_to_ms),
)


@dataclass(frozen=True)
class Settings:
    timeout_ms: int
    format_version: int = FORMAT.version


@pytest.mark.parametrize(
    "table",
    [
        {"format_version": 1, "timeout": 2},
        {"format_version": 2, "timeout_s": 2},
        {"format_version": 3, "timeout_ms": 2000},
    ],
)
def test_every_version_is_migrated_to_the_current_one(table):
    assert FORMAT.parse_record(Settings, table, "settings.json") == Settings(2000, 3)


@pytest.mark.parametrize("record", [Settings(5), {"timeout_ms": 5}])
def test_a_written_record_is_read_back(record, tmp_path):
    FORMAT.write_record(record, tmp_path / "settings.json")
    assert FORMAT.read_record(Settings, tmp_path / "settings.json") == Settings(5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 4, "new_key": 1}', "format version 4.* up to 3: upgrade saledge"),
        ('{"timeout_ms": 1}', "is not a settings file"),
        ('{"format_version": "3"}', "is not a settings file"),
        ('{"format_version": 0}', "is not a settings file"),
        ('{"format_version": 1}', "not valid in format version 1.*timeout"),
        ('{"format_version": 3, "timeout_ms": "1"}', "timeout_ms must be of type int, got '1'"),
        ("{", "malformed"),
    ],
)
def test_an_invalid_file_raises_the_error_type_of_its_format(text, message, tmp_path):
    (tmp_path / "settings.json").write_text(text)
    with pytest.raises(ModelError, match=rf"settings\.json.*{message}"):
        FORMAT.read_record(Settings, tmp_path / "settings.json")
