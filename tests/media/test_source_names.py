from pathlib import Path

import pytest

from saledge.media.source_names import classify_source, is_video, redact_source_name


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        (0, "camera"),
        ("2", "camera"),
        ("/dev/video0", "camera"),
        ("rtsp://camera.example/live", "url"),
        ("nvarguscamerasrc ! nvvidconv ! appsink", "pipeline"),
        ("wow! a clip.MOV", "file"),
        (Path("clip.mp4"), "file"),
    ],
)
def test_sources_are_classified_by_name(source, kind):
    assert classify_source(source) == kind
    assert is_video(source)


def test_images_and_directories_are_not_videos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("2024").mkdir()
    Path("frames.mp4").mkdir()
    assert not any(map(is_video, ["photo.jpg", "2024", "frames.mp4", None]))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("rtsp://admin:SECRET@cam:554/live", "rtsp://cam:554/live"),
        ("rtsp://admin:S@E/C#RET@cam/live", "rtsp://cam/live"),
        ("rtsp://admin:SEC?RET=@cam/live", "rtsp://***"),
        ("http://cam/video.cgi?user=admin&pwd=SECRET", "http://cam/video.cgi"),
        ("http://cam/video.cgi?pwd=SEC@RET", "http://***"),
        ("rtsp://cam/user=admin_password=SECRET_channel=1.sdp", "rtsp://cam/"),
        (" rtsp://admin:SECRET@cam/live", " rtsp://cam/live"),
        (Path("rtsp://admin:SECRET@cam/live"), "rtsp:/cam/live"),
        ("admin:SECRET@cam/live", "cam/live"),
        ("rtspsrc location=rtsp://a:SECRET@cam user-pw=SECRET ! appsink", "rtspsrc ! appsink"),
        ('rtspsrc user-pw="SE ! CRET" ! appsink', "rtspsrc ! appsink"),
        ("cam/video.cgi?user=admin&pwd=SECRET", "cam/video.cgi"),
        (Path("http://cam/video.cgi?pwd=SECRET"), "http:/cam/video.cgi"),
        (Path("rtsp://cam/user=admin_password=SECRET.sdp"), "rtsp:/cam/"),
        ("rtspsrc user-pw=SECRET location=rtsp://a@cam ! fakesink", "rtspsrc ! fakesink"),
        ("C:/clips/speed=2.mp4", "C:/clips/speed=2.mp4"),
        ("clips/me@home.mp4", "clips/me@home.mp4"),
    ],
)
def test_credentials_are_redacted(source, expected):
    assert redact_source_name(source) == expected
