"""Batching of queued frames across sources, and the timing of their inference.

Non-live frames are inferred ahead of the consumer, on worker threads, for throughput. A live frame
is inferred only when the consumer requests a result, so that it is the newest one.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from saledge.backends.protocol import Backend
from saledge.detection.protocol import FrameDetector
from saledge.detection.saliency import Saliency
from saledge.streaming.feed import Feed
from saledge.tracking.tracker import InferenceRequest, StreamResult, Tracker

MAX_BATCH_SIZE = 8
POLL_INTERVAL_S = 0.1

Batch = list[tuple[Feed, InferenceRequest]]
Event = tuple[Feed, StreamResult | None]
"""A feed's next result, or None after its last one."""


def _infer_batch(runner: Backend, batch: Batch) -> list[Saliency]:
    frames = [request.frame for _, request in batch]
    return list(map(Saliency, frames, runner.run(frames)))


class Scheduler:
    """Calls each feed's tracker on the consumer's thread, before and after a batch's inference."""

    def __init__(self, detector: FrameDetector, stop: threading.Event) -> None:
        self.condition = threading.Condition()
        self._detector, self._stop = detector, stop
        worker_count = detector.runner.worker_count
        self._max_pending_batches = worker_count + 2
        self._active_feeds: list[Feed] = []  # least recently served first
        self._trackers: dict[Feed, Tracker] = {}
        self._executor = ThreadPoolExecutor(worker_count, "saledge-infer")
        self._pending: deque[tuple[Batch, Future[list[Saliency]]]] = deque()
        self._live_batch_size = MAX_BATCH_SIZE

    def add_feed(self, feed: Feed, tracker: Tracker) -> None:
        self._active_feeds.append(feed)
        self._trackers[feed] = tracker

    def close(self) -> None:
        # Called by `atexit` and again by the generator, which must not rejoin a blocked reader.
        feeds, self._trackers = list(self._trackers), {}
        for feed in feeds:
            feed.stop()
        self._executor.shutdown(cancel_futures=True)
        for feed in feeds:
            feed.join()

    def generate_events(self) -> Iterator[Event]:
        while self._active_feeds:
            with self.condition:
                while not self._poll_feeds():
                    if self._stop.is_set():
                        return
                    self.condition.wait(POLL_INTERVAL_S)
                finished_feeds = self._get_finished_feeds()
            for feed in finished_feeds:
                self._active_feeds.remove(feed)
                yield feed, None
            if self._is_next_batch_done():
                batch, future = self._pending.popleft()
                for (feed, request), saliency in zip(batch, future.result(), strict=True):
                    yield feed, self._trackers[feed].update_state(request, saliency)
            yield from self._generate_live_events()

    def _poll_feeds(self) -> bool:
        """Submit the queued non-live frames, and return whether an event is available."""
        while len(self._pending) < self._max_pending_batches and (
            batch := self._pop_batch(live=False, max_size=MAX_BATCH_SIZE)
        ):
            runner = self._detector.runner.get_throughput_backend()
            future = self._executor.submit(_infer_batch, runner, batch)
            future.add_done_callback(self._notify_consumer)
            self._pending.append((batch, future))
        for feed in self._active_feeds:
            feed.end_if_stalled()
        return self._is_next_batch_done() or bool(
            self._get_ready_feeds(live=True) or self._get_finished_feeds()
        )

    def _notify_consumer(self, _: object) -> None:
        with self.condition:
            self.condition.notify_all()

    def _is_next_batch_done(self) -> bool:
        return bool(self._pending) and self._pending[0][1].done()

    def _get_ready_feeds(self, live: bool) -> list[Feed]:
        return [f for f in self._active_feeds if f.queue and bool(f.source.live) == live]

    def _get_finished_feeds(self) -> list[Feed]:
        busy = {feed for batch, _ in self._pending for feed, _ in batch}
        return [f for f in self._active_feeds if f.has_ended and not (f.queue or f in busy)]

    def _pop_batch(self, live: bool, max_size: int) -> Batch:
        """Pop one frame from each non-empty queue, without waiting for the other feeds."""
        feeds = self._get_ready_feeds(live)[:max_size]
        if feeds and not live:
            self._active_feeds.sort(key=feeds.__contains__)
            self.condition.notify_all()
        return [(feed, self._pop_request(feed)) for feed in feeds]

    def _pop_request(self, feed: Feed) -> InferenceRequest:
        queued = feed.pop_frame()
        return self._trackers[feed].prepare_request(
            queued.frame, timestamp_s=queued.timestamp_s, index=queued.index
        )

    def _generate_live_events(self) -> Iterator[Event]:
        with self.condition:
            if not (feeds := self._get_ready_feeds(live=True)):
                return
            feeds[0].wait_for_newer_frame()
            batch = self._pop_batch(live=True, max_size=self._live_batch_size)
        saliencies = _infer_batch(self._detector.runner, batch)
        inferred_s, delivered_count = time.monotonic(), 0
        for (feed, request), saliency in zip(batch, saliencies, strict=True):
            # While a slow consumer processes one result, the rest of the batch becomes stale.
            is_stale = time.monotonic() - inferred_s > feed.frame_interval_s / 2
            if delivered_count and feed.queue and is_stale:
                continue
            delivered_count += 1
            self._active_feeds.remove(feed)
            self._active_feeds.append(feed)
            yield feed, self._trackers[feed].update_state(request, saliency)
        # Limit the batch size to what the consumer processes within one frame interval.
        is_slow = time.monotonic() - inferred_s > min(feed.frame_interval_s for feed, _ in batch)
        doubled_size = min(2 * self._live_batch_size, MAX_BATCH_SIZE)
        self._live_batch_size = delivered_count if is_slow else doubled_size
