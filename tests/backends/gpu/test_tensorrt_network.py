"""The tensorrt back end through the public API. .ci/check-tensorrt runs it on each binding."""

import json
import logging
import threading

import numpy as np
import pytest

import saledge
from saledge.backends.gpu.device import Gpu
from saledge.compiler import cache
from saledge.compiler.engine_graph import engine_graph
from saledge.compiler.tensorrt import RTX, RTX_CAPABILITIES, find_installed_module
from saledge.core.errors import BackendError, ModelError
from saledge.core.model_file import list_bundled_models, open_model

if find_installed_module() is None:
    pytest.skip("needs TensorRT or TensorRT-RTX", allow_module_level=True)

from saledge.backends import building
from saledge.backends.protocol import LoadOptions
from saledge.compiler.targets import load_target
from saledge.compiler.tensorrt import bindings, builder
from tests.compiler.graphs import parse_graph
from tests.emulation.fake_tensorrt import find_parser_violations


def load_detector(model="mcsnet-lite", size=160, **options):
    return saledge.load(model, backend="tensorrt", size=size, **options)


def measure_mean_difference(result, other):
    return np.abs(result.map.astype(int) - other.map).mean()


@pytest.fixture
def engine_path(emulated_tensorrt, cli, tmp_path, monkeypatch):
    pytest.importorskip("typer")
    monkeypatch.setattr(building, "WARM_UP_RUNS", 0)
    monkeypatch.setattr(building, "TIMED_RUNS", 1)
    finished = cli("build", "--size", 160, "-o", tmp_path / "model.engine")
    assert finished.status == 0 and "agrees with the CPU" in finished.out
    return tmp_path / "model.engine"


@pytest.mark.gpu
def test_a_real_engine_agrees_with_the_cpu_and_is_finite_on_flat_frames(detector, photo):
    if bindings.IS_RTX and "{}.{}".format(*Gpu().compute_capability) not in RTX_CAPABILITIES:
        pytest.skip("TensorRT-RTX does not run on this GPU")
    flat = [np.full((64, 64, 3), colour, np.uint8) for colour in (0, 255, (0, 0, 255))]
    with load_detector() as engine:
        for frame in (photo, *flat):
            assert measure_mean_difference(engine(frame), detector(frame)) < 2


@pytest.mark.parametrize("model", list_bundled_models())
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_each_model_passes_the_check_at_load(emulated_tensorrt, model, precision):
    with load_detector(model, min(open_model(model).info.sizes), precision=precision) as engine:
        assert (engine.backend, engine.precision) == ("tensorrt", precision)


def test_frames_replay_the_graph_and_a_batch_gets_its_own_engine(
    emulated_tensorrt, detector, photo
):
    frames = [photo, photo[::-1, 50:], photo[100:, ::-1]]
    with load_detector() as engine:
        assert measure_mean_difference(engine(photo), detector(photo)) < 1
        assert (emulated_tensorrt.builds, emulated_tensorrt.executions) == (1, 2)
        for result, frame in zip(engine.batch(frames), frames, strict=True):
            assert measure_mean_difference(result, detector(frame)) < 1
        assert emulated_tensorrt.builds == 2


def test_build_warms_the_cache_and_a_stale_engine_is_rebuilt(emulated_tensorrt, engine_path):
    load_detector().close()
    assert emulated_tensorrt.builds == 1
    assert emulated_tensorrt.kernel_caches_read == (find_installed_module() == RTX)
    emulated_tensorrt.header = b"version 2:"
    load_detector().close()
    assert emulated_tensorrt.builds == 2
    assert len(list(cache.get_cache_directory().glob("*.plan"))) == 1


def test_a_saved_engine_loads_by_itself_and_takes_batches(engine_path, detector, photo):
    with saledge.load(engine_path) as engine:
        assert (engine.size, engine.info) == (160, detector.info)
        assert all(
            measure_mean_difference(result, detector(photo)) < 1
            for result in engine.batch([photo] * 2)
        )


def test_incompatible_engine_error_names_its_target_and_library(emulated_tensorrt, engine_path):
    emulated_tensorrt.header = b"version 2:"
    with pytest.raises(ModelError, match=r"RTX 40.*saledge build.*is from another version\)$"):
        saledge.load(engine_path)
    sidecar = engine_path.with_suffix(".engine.json")
    table = json.loads(sidecar.read_text())
    table["build"]["library"] = "another"
    sidecar.write_text(json.dumps(table))
    with pytest.raises(ModelError, match="was built with another"):
        saledge.load(engine_path)


def test_build_rejects_an_engine_that_disagrees_with_the_cpu(emulated_tensorrt, monkeypatch):
    compute_map = building.compute_expected_map
    monkeypatch.setattr(
        building, "compute_expected_map", lambda *arguments: 255 - compute_map(*arguments)
    )
    with pytest.raises(BackendError, match="disagrees with the CPU"):
        building.build_engine(open_model("mcsnet-lite"), LoadOptions(size=160))


def test_only_rtx_builds_for_another_gpu(emulated_tensorrt):
    arguments = open_model("mcsnet-lite"), LoadOptions(size=160), load_target("rtx-30")
    if bindings.IS_RTX:
        assert building.build_engine(*arguments).plain_ms is None
    else:
        with pytest.raises(BackendError, match="only for the GPU that it runs on"):
            building.build_engine(*arguments)


@pytest.mark.parametrize("result", [None, False])
def test_a_failed_call_reports_the_first_error(result):
    severity = bindings.trt.ILogger.Severity
    with bindings.capture_log() as log:
        for level, text in [(severity.WARNING, "a"), (severity.ERROR, "b"), (severity.ERROR, "c")]:
            bindings.LOGGER.log(level, text)
        assert log.require_result([], "be empty") == []
        with pytest.raises(BackendError, match=r"could not work: b$"):
            log.require_result(result, "work")


def test_the_applications_messages_reach_python_logging(emulated_tensorrt, caplog):
    load_detector().close()
    caplog.clear()
    with Gpu().activate():
        bindings.trt.Runtime(bindings.trt.Logger()).deserialize_cuda_engine(b"application's plan")
    assert ("saledge.tensorrt", logging.ERROR, "cudaError 35") in caplog.record_tuples


@pytest.mark.parametrize(
    ("severity", "level"),
    [
        ("INTERNAL_ERROR", "CRITICAL"),
        ("WARNING", "WARNING"),
        ("INFO", "INFO"),
        ("VERBOSE", "DEBUG"),
    ],
)
def test_forwarded_messages_keep_their_severity(caplog, severity, level):
    caplog.set_level(logging.DEBUG, "saledge.tensorrt")
    bindings.LOGGER.log(getattr(bindings.trt.ILogger.Severity, severity), "100% done")
    assert [(record.levelname, record.message) for record in caplog.records] == [
        (level, "100% done")
    ]


def test_another_threads_error_is_forwarded_and_not_captured(caplog):
    error = bindings.trt.ILogger.Severity.ERROR
    with bindings.capture_log() as log:
        thread = threading.Thread(target=bindings.LOGGER.log, args=(error, "application"))
        thread.start()
        thread.join()
        bindings.LOGGER.log(error, "saledge")
    assert (log.errors, caplog.messages) == (["saledge"], ["application"])


def test_a_failure_refers_to_the_applications_logger_if_that_was_first(emulated_tensorrt):
    bindings.trt.Runtime(bindings.trt.Logger())
    emulated_tensorrt.build_error = "no tactic"
    with pytest.raises(BackendError, match="the application has a TensorRT logger"):
        load_detector()


def test_non_fatal_errors_are_not_reported_as_the_cause(emulated_tensorrt):
    emulated_tensorrt.max_workspace_bytes = 1 << 20
    emulated_tensorrt.build_error = "no tactic"
    graph = parse_graph(
        "f (float[1, 8] x, float[8] scale) => (float[1, 8] y) { y = LayerNormalization(x, scale) }"
    )
    with (
        Gpu().activate(),
        pytest.raises(BackendError, match="could not build the engine: no tactic"),
    ):
        builder.build_plan(graph, load_target("rtx-40"))


def test_each_execution_reports_its_own_error(emulated_tensorrt, monkeypatch, photo):
    monkeypatch.setattr(Gpu, "capture", lambda gpu, enqueue: enqueue)
    with load_detector() as engine:
        for error in ("first error", "second error"):
            emulated_tensorrt.execution_errors.append(error)
            with pytest.raises(BackendError, match=f"could not run the engine: {error}"):
                engine(photo)


def test_engines_are_built_without_tf32(emulated_tensorrt, engine_path):
    flags = engine_path.read_bytes().removeprefix(emulated_tensorrt.header).partition(b"\n")[0]
    assert flags == (b"REQUIRE_USER_ALLOCATION" if bindings.IS_RTX else b"")


def test_an_engine_runs_on_a_second_gpu(emulated_tensorrt, detector, photo):
    with load_detector(device=1) as engine:
        assert measure_mean_difference(engine(photo), detector(photo)) < 1


@pytest.mark.skipif(not bindings.IS_RTX, reason="needs TensorRT-RTX")
def test_rejected_activation_memory_fails_the_load(emulated_tensorrt, monkeypatch):
    monkeypatch.setattr("tests.emulation.fake_tensorrt.ALIGNMENT", 1 << 62)
    with pytest.raises(BackendError, match=r"activation memory: .* not aligned"):
        load_detector()


@pytest.mark.skipif(not bindings.IS_RTX, reason="needs TensorRT-RTX")
def test_a_rejected_kernel_cache_is_replaced(emulated_tensorrt):
    load_detector().close()
    (entry,) = cache.get_cache_directory().glob("*.kernels")
    cache.write_entry(entry.name, b"from another driver")
    load_detector().close()
    assert cache.read_entry(entry.name) == b"kernels"


@pytest.mark.parametrize("model", list_bundled_models())
def test_int8_graphs_meet_the_oldest_parsers_rules(model):
    file = open_model(model)
    assert find_parser_violations(engine_graph(file.graph, min(file.info.sizes), "int8")) == []
