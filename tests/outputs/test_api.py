import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from saledge import InputError, OutputError
from saledge.core.bundled import PACKAGE
from saledge.outputs import write_outputs
from tests.media.clips import read_clip, write_clip


def test_directory_of_cutouts_is_written_without_printing(detector, capsys):
    jobs = write_outputs(detector, Path("photos"), Path("cutouts"), "cutout")
    assert [job.output_path for job in jobs] == [Path("cutouts/a.png"), Path("cutouts/b.png")]
    with Image.open("cutouts/b.png") as image:
        assert (image.mode, image.size) == ("RGBA", (512, 480))
    assert tuple(capsys.readouterr()) == ("", "")


def test_blurred_video_has_every_frame(detector):
    (job,) = write_outputs(detector, "clip.mp4", "blurred.mp4", "blur")
    assert (job.frame_count, job.is_interrupted, job.error) == (6, False, None)
    assert len(read_clip(Path("blurred.mp4")).frames) == 6


def test_progress_is_reported_on_the_calling_thread(detector):
    events, threads = [], set()

    def record_progress(progress):
        events.append(progress)
        threads.add(threading.current_thread())

    write_outputs(detector, ["photos", "clip.mp4"], "out", on_progress=record_progress)
    assert [event.completed_count for event in events] == [0, 1, 2, 2, *range(7), 6]
    assert [(e.name, e.unit, e.total_count) for e in events if e.is_finished] == [
        ("images", "images", 2),
        ("clip.mp4", "frames", 6),
    ]
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("source", ["missing.jpg", "corrupt.jpg", "corrupt.mp4"])
def test_source_error_is_raised_unless_on_error_is_given(detector, source):
    for name in ("corrupt.jpg", "corrupt.mp4"):
        Path(name).write_text("not media")
    with pytest.raises(InputError, match=source):
        write_outputs(detector, source, "out")
    errors = []
    jobs = write_outputs(detector, [source, "photos"], "out", on_error=errors.append)
    assert len(errors) == 1 and source in str(errors[0])
    assert [job.name for job in jobs if not job.error] == ["photos/a.jpg", "photos/b.jpg"]
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.png", "b.png"]


def test_stop_finalises_the_current_video_and_skips_the_next(detector, tmp_path):
    stop = threading.Event()

    def stop_after_two_frames(progress):
        if progress.completed_count == 2:
            stop.set()

    sources = ["clip.mp4", write_clip(tmp_path / "next.mp4", 2)]
    jobs = write_outputs(detector, sources, "out", on_progress=stop_after_two_frames, stop=stop)
    assert [(job.frame_count, job.is_interrupted) for job in jobs] == [(2, True), (0, False)]
    assert len(read_clip(Path("out/clip.mp4")).frames) == 2


def test_foreign_file_is_replaced_only_with_overwrite(detector):
    Path("out").mkdir()
    Path("out/a.png").write_text("a user's file")
    with pytest.raises(OutputError, match="overwrite=True"):
        write_outputs(detector, "photos", "out")
    assert write_outputs(detector, "photos", "out", overwrite=True)[0].frame_count == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "sepia"}, "kind must be one of map, .* got 'sepia'"),
        ({"worker_count": 0}, "worker_count must be a positive integer, got 0"),
        ({"sources": np.zeros((2, 2, 3), np.uint8)}, "sources must be .* got ndarray"),
        ({"sources": "clip.mp4", "depth": "photos"}, "only for images, got photos"),
    ],
)
def test_invalid_argument_is_named_with_its_value(detector, arguments, message):
    with pytest.raises(InputError, match=message):
        write_outputs(detector, **{"sources": "photos", "destination": "out"} | arguments)


def test_imports_are_lazy():
    code = """
import sys, saledge.outputs, saledge.cli.app, saledge.cli.predict
assert "numpy" not in sys.modules
assert saledge.cli.app.main(["predict", sys.argv[1], "-o", sys.argv[2], "--backend", "cpu"]) == 0
assert "av" not in sys.modules
"""
    paths = [Path(name).resolve() for name in ("photos/a.jpg", "out")]
    subprocess.run([sys.executable, "-c", code, *paths], cwd=PACKAGE.parent, check=True)
