import numpy as np
import pytest

import saledge
from tests.media.clips import draw_frame


def summarize_result(result):
    position = (result.key, result.index, result.timestamp_s, result.dropped)
    return type(result), position, result.map.tobytes(), result.objects()


@pytest.mark.parametrize("smooth", [False, True])
def test_a_tracker_returns_what_stream_yields(detector, photo, smooth):
    depth = np.full(photo.shape[:2], 1500, np.uint16)
    frames = [np.roll(photo, 4 * index, axis=1) for index in range(3)] + [photo[::-1]]
    tracker = saledge.Tracker(detector, smooth)
    actual = [tracker(frame, depth, timestamp_s=index / 30) for index, frame in enumerate(frames)]
    expected = detector.stream([(frame, depth) for frame in frames], smooth)
    assert list(map(summarize_result, actual)) == list(map(summarize_result, expected))


def test_the_two_halves_batch_inference_across_trackers(brightness_detector):
    reference, *trackers = (saledge.Tracker(brightness_detector) for _ in range(3))
    for index in range(3):
        frame, timestamp_s = draw_frame(index), index / 30
        expected = summarize_result(reference(frame, timestamp_s=timestamp_s))
        requests = [tracker.prepare_request(frame, timestamp_s=timestamp_s) for tracker in trackers]
        saliencies = brightness_detector.batch([request.frame for request in requests])
        for tracker, request, saliency in zip(trackers, requests, saliencies, strict=True):
            assert summarize_result(tracker.update_state(request, saliency)) == expected


def test_skipped_indices_and_discarded_requests_count_as_dropped(brightness_detector):
    tracker = saledge.Tracker(brightness_detector)
    tracker.prepare_request(draw_frame(0), index=2)
    result = tracker(draw_frame(1))
    assert (result.index, result.dropped) == (3, 3)
    with pytest.raises(saledge.InputError, match="index must be at least 4, got 3"):
        tracker.prepare_request(draw_frame(0), index=3)


def test_default_timestamps_start_at_zero(brightness_detector):
    tracker = saledge.Tracker(brightness_detector)
    first, second = (tracker(draw_frame(index)) for index in range(2))
    assert 0 == first.timestamp_s <= second.timestamp_s
    assert first.objects()[0].id == second.objects()[0].id == 1


def test_format_options_reach_the_detector(brightness_detector):
    result = saledge.Tracker(brightness_detector)(draw_frame(0), pixel_format="rgb")
    assert np.array_equal(result.frame, draw_frame(0)[:, :, ::-1])


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize(
    ("frame", "timestamp_s", "message"),
    [
        (draw_frame(0), float("nan"), "timestamp_s must be a finite number, got nan"),
        (draw_frame(0), "1", "timestamp_s must be a finite number, got '1'"),
        (None, 0, "None"),
    ],
)
def test_invalid_input_does_not_change_state(
    brightness_detector, smooth, frame, timestamp_s, message
):
    tracker = saledge.Tracker(brightness_detector, smooth)
    with pytest.raises(saledge.InputError, match=message):
        tracker(frame, timestamp_s=timestamp_s)
    assert tracker(draw_frame(0)).index == 0


def test_a_tracker_requires_a_detector():
    with pytest.raises(saledge.InputError, match=r"detector must come from .* got 'mcsnet-lite'"):
        saledge.Tracker("mcsnet-lite")
