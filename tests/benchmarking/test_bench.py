import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from saledge.backends import registry
from saledge.benchmarking import bench, comparison, latency, sweep
from saledge.benchmarking.latency import Configuration, Measurement, Settings, Timing
from saledge.benchmarking.sweep import Sweep
from saledge.core import jetson
from saledge.core.bundled import get_bundled_directory
from saledge.core.errors import BackendError
from tests.streaming.rtsp import TIMEOUT_S, wait_until

FAST_OPTIONS = ("--backend", "cpu", "--size", 160, "--frame", "64x48", "--threads", 1)
BASE = Configuration("mcsnet-lite", "cpu", "fp32", 160, (64, 48), 1)


def create_measurement(ms, noise=0.0, s_measure=None, memory=100.0, **changes):
    timing = Timing(ms, ms, ms, ms, noise, noise)
    accuracy = {"s_measure": s_measure, "mae": 0.1} if s_measure else {}
    fields = (timing, 1000 / ms, {"network": timing}, 0.5, memory)
    return Measurement(replace(BASE, **changes), "mcsnet-lite", *fields, accuracy=accuracy)


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(registry, "get_gpu_count", lambda: 0)


@pytest.fixture
def timings(monkeypatch):
    """Milliseconds for each measurement to come, so that comparisons do not depend on the clock."""
    queue = []

    def measure_configuration(configuration, *_):
        if isinstance(ms := queue.pop(0), Exception):
            raise ms
        return replace(
            create_measurement(ms), configuration=replace(configuration, precision="fp32")
        )

    for module in (sweep, bench):
        monkeypatch.setattr(module, "measure_in_subprocess", measure_configuration)
    return queue


@pytest.fixture
def data(tmp_path, photo):
    for directory, pixels in (("images", photo), ("masks", np.tri(48, 64, dtype=np.uint8))):
        (tmp_path / directory).mkdir()
        cv2.imwrite(str(tmp_path / directory / "a.png"), pixels)
    return tmp_path


@pytest.mark.usefixtures("data")
def test_sweep_reports_latency_and_accuracy(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(jetson, "get_power_mode", lambda: "MAXN")
    options = ("--batch", "1,2", "--runs", 5, "--warm-up", 1, "--data", tmp_path, "--json")
    finished = cli("bench", *FAST_OPTIONS, *options, "-o", tmp_path / "out")
    report = json.loads(finished.out)
    assert finished.status == 0
    assert report == json.loads((tmp_path / "out/bench.json").read_text())
    assert (report["hardware"]["threads"], report["hardware"]["power_mode"]) == (1, "MAXN")
    assert "onnxruntime" in report["versions"]
    scored = json.loads(cli("eval", tmp_path, *FAST_OPTIONS[:4], "--json").out)
    for batch, result in zip((1, 2), report["results"], strict=True):
        times = result["latency_ms"]
        assert 0 < times["p50"] <= times["p95"] <= times["p99"]
        assert result["fps"] == pytest.approx(1000 * batch / times["mean"], abs=0.01)
        assert list(result["stages_ms"]) == ["prepare", "network", "upsample"]
        assert result["accuracy"]["s_measure"] == pytest.approx(scored["s_measure"])
        assert result["load_s"] > 0
    assert cv2.imread(str(tmp_path / "out/bench.png")).std() > 0


def test_an_rgbd_model_is_timed_with_depth(cli):
    finished = cli(
        "bench", *FAST_OPTIONS, "--model", "hanet-lite", "--runs", 2, "--warm-up", 1, "--json"
    )
    assert finished.status == 0
    assert json.loads(finished.out)["results"][0]["latency_ms"]["p50"] > 0


def test_a_gpu_reports_five_stages_and_its_memory(torch_device, monkeypatch):
    monkeypatch.setattr(registry, "get_gpu_count", lambda: 1)
    result = latency.measure_configuration(
        replace(BASE, backend="cuda"), Settings(runs=2, warm_up=0)
    )
    assert tuple(result.stages_ms) == latency.STAGES
    assert result.gpu
    assert result.gpu_memory_mib is not None


def test_warm_up_is_excluded_and_frames_differ(monkeypatch):
    clock = iter([0, 9, 0, 0.001, 0, 0.002])
    monkeypatch.setattr(latency.time, "perf_counter", lambda: next(clock))
    times = latency._time_calls(len, iter([[]] * 9), Settings(runs=2, warm_up=1))
    monkeypatch.undo()
    assert times == [1, 2]
    (first, depth), (second, _), *_ = latency.create_input_frames([], (64, 36), with_depth=True)
    assert (first.shape, depth.shape) == ((36, 64, 3), (36, 64))
    assert not np.array_equal(first, second)


def test_percentiles_and_noise():
    timing = Timing.from_samples(range(101))
    assert (timing.p50, timing.p95, timing.p99) == (50, 95, 99)
    assert Timing.from_samples([1, 3] * 50).p50_noise == 0 < timing.p50_noise


def test_all_expands_to_available_configurations():
    actual = Sweep(["mcsnet-lite"], "all", "all", "160,192", "720p,8x6").list_configurations(
        Settings()
    )
    assert {(each.backend, each.precision) for each in actual} == {("cpu", "fp32"), ("cpu", "int8")}
    assert {each.frame for each in actual} == {(1280, 720), (8, 6)}
    assert len(actual) == 8


def test_budget_selects_by_accuracy_per_frame_size():
    results = [
        create_measurement(3, s_measure=0.90, size=256),
        create_measurement(4, s_measure=0.89, size=320),
        create_measurement(6, s_measure=0.95, size=384),
        create_measurement(7, s_measure=0.90, frame=(8, 8)),
    ]
    assert comparison.select_best_within_budget(results, 5) == {"64x48": results[0], "8x8": None}


def test_a_budget_is_met_or_fails(cli, timings):
    options = ("bench", "--precision", "fp32", "--size", "160,192,224", "--budget-ms")
    timings += [2, 4, 6] * 2
    met, missed = cli(*options, 5), cli(*options, 1)
    assert (met.status, missed.status) == (0, 1)
    assert "within 5 ms at p99: mcsnet-lite cpu fp32 192" in met.out
    assert "nothing meets 1 ms at p99: the fastest, mcsnet-lite cpu fp32 160" in missed.err


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (create_measurement(10.9, s_measure=0.899), []),
        (create_measurement(12, noise=1), []),
        (create_measurement(12), ["p50", "p95"]),
        (create_measurement(5, memory=130), ["peak"]),
        (create_measurement(5, s_measure=0.89), ["S-measure"]),
    ],
)
def test_regressions(new, expected):
    actual = comparison.find_regressions(
        new, create_measurement(10, s_measure=0.9), 0.1, same_data=True
    )
    assert [text.split()[0] for text in actual] == expected


def test_a_baseline_fails_only_on_a_slowdown_that_repeats(cli, timings, tmp_path):
    timings += [10, 20, 10, 20, 20, 10]
    cli("bench", *FAST_OPTIONS, "-o", tmp_path)
    compare = ("bench", *FAST_OPTIONS, "--baseline", tmp_path / "bench.json")
    assert cli(*compare).status == 0
    slower, unrelated = cli(*compare), cli(*compare, "--batch", 2)
    assert (slower.status, unrelated.status) == (1, 1)
    assert "p50 rose from 10.00 to 20.00 ms" in slower.err
    assert "holds none of these configurations" in unrelated.err
    assert "would replace" in cli(*compare, "-o", tmp_path).err


def test_int8_is_swept_only_where_the_table_covers_it(cli, timings, tmp_path):
    table = json.loads((get_bundled_directory("calibration") / "mcsnet-lite.json").read_text())
    (tmp_path / "ranges.json").write_text(json.dumps(table | {"sizes": [192]}))
    options = ("bench", "--precision", "all", "--calibration", tmp_path / "ranges.json", "--size")
    timings += [3, 3, 3]
    some, none = cli(*options, "160,192"), cli(*options, 160)
    assert (some.status, none.status, timings) == (0, 1, [])
    assert "warning: skipped 1 of the INT8 configurations" in some.err
    assert "made for size 192, not 160" in none.err


def test_unreadable_sample_is_reported_and_skipped(cli, timings, data):
    for directory in ("images", "masks"):
        (data / directory / "bad.png").write_text("no image")
    timings.append(3)
    finished = cli("bench", *FAST_OPTIONS, "--data", data)
    assert (finished.status, finished.err.count("bad.png")) == (1, 1)
    assert "Accuracy is on 1 images" in finished.out
    assert "holds inputs" in cli("bench", *FAST_OPTIONS, "--data", data, "-o", data / "masks").err


def test_failed_configuration_does_not_stop_the_sweep(cli, timings):
    timings += [BackendError("out of memory"), 3]
    finished = cli("bench", *FAST_OPTIONS, "--batch", "64,1", "--json")
    assert (finished.status, len(json.loads(finished.out)["results"])) == (1, 1)
    assert "batch 64 failed: out of memory" in finished.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "cpu,cuda"], "an NVIDIA GPU"),
        (["--backend", "gpu"], "unknown backend 'gpu'"),
        (["--precision", "fp32,fp16"], "not fp16"),
        (["--size", "100"], "no size 100"),
        (["--frame", "99999x99999"], "WIDTHxHEIGHT"),
        (["--batch", "0"], "--batch must be an integer in [1, 256], got '0'"),
        (["--budget-ms", "nan"], "above 0"),
        (["--budget-ms", 5, "--runs", 10], "at least 100 runs"),
        (["--baseline", "other.json"], "not a report"),
        (["--baseline", "newer.json"], "upgrade saledge"),
        (["--calibration", "ranges.json"], "--calibration requires --precision int8"),
        (["--precision", "fp32,int8", "--calibration", "other.json"], "not a range table"),
        (["--limit", 5], "--limit requires --data"),
    ],
)
def test_invalid_options_fail_before_measurement(
    cli, timings, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text('{"mae": 0}')
    (tmp_path / "newer.json").write_text('{"format_version": 9, "results": []}')
    finished = cli("bench", *arguments)
    assert (finished.status, finished.err.count("\n")) == (1, 1)
    assert message in finished.err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_worker_exits_when_parent_is_killed():
    command = [sys.executable, "-m", "saledge", "bench", *map(str, FAST_OPTIONS), "--runs", "5000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        wait_until(lambda: len(children.read_text().split()) == 2)  # with a resource tracker
        worker = children.read_text().split()[1]
        wait_until(lambda: "onnxruntime" in Path(f"/proc/{worker}/maps").read_text())
        process.kill()
        process.communicate(timeout=TIMEOUT_S)  # which waits for all that share its stdout
