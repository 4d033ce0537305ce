import errno
import os
from pathlib import Path

import pytest

from saledge.core.errors import OutputError
from saledge.core.files import stage_atomic_write, write_atomically


def test_a_failed_write_keeps_the_old_file_and_leaves_no_temporary_file(tmp_path):
    path = tmp_path / "new" / "map.png"
    write_atomically(path, b"old")
    with (
        pytest.raises(OutputError, match=r"map\.png: No space"),
        stage_atomic_write(path) as temporary_path,
    ):
        temporary_path.write_bytes(b"ne")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_a_private_file_stays_private(tmp_path):
    path = tmp_path / "cutout.png"
    path.touch(0o600)
    write_atomically(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


@pytest.mark.parametrize(
    ("name", "message"), [("pipe", "a pipe"), (".", "a directory"), ("file/a", "Not a directory")]
)
def test_only_a_regular_file_is_replaced(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    Path("file").touch()
    with pytest.raises(OutputError, match=message):
        write_atomically(Path(name), b"new")
    assert Path("pipe").is_fifo()
