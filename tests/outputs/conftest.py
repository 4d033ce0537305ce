import shutil
from pathlib import Path

import pytest

from tests.media.clips import write_clip


@pytest.fixture(autouse=True)
def _create_inputs(tmp_path, monkeypatch, photo_path):
    """Run in a directory that contains `photos/a.jpg`, `photos/b.jpg` and a 6-frame `clip.mp4`."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for name in ("a.jpg", "b.jpg"):
        shutil.copy(photo_path, Path("photos", name))
    write_clip(tmp_path / "clip.mp4", 6)
