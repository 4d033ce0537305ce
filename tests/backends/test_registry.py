"""One module and one registry entry add a back end to every feature."""

import json
from dataclasses import replace

import numpy as np
import pytest

import saledge
from saledge.backends.registry import BACKENDS, Requirement
from saledge.benchmarking import latency, sweep
from saledge.diagnostics import installation
from tests.backends.toy_backend import TOY_SPEC, ToyBackend


@pytest.fixture(autouse=True)
def _register_toy_backend(monkeypatch):
    monkeypatch.setitem(BACKENDS, "toy", TOY_SPEC)


def test_calls_batches_and_streams_run_on_it(detector, photo):
    with saledge.load(backend="toy", size=160) as toy:
        assert (toy.backend, toy.precision) == ("toy", "fp32")
        results = [toy(photo), *toy.batch([photo] * 2), *toy.stream([photo] * 2)]
    assert len(results) == 5
    for result in results:
        assert np.abs(result.map.astype(int) - detector(photo).map).mean() < 0.5


def test_auto_selects_it_in_registry_order(monkeypatch):
    monkeypatch.setattr("saledge.backends.registry.BACKENDS", {"toy": TOY_SPEC} | BACKENDS)
    monkeypatch.setattr("saledge.backends.registry.get_gpu_count", lambda: 0)
    assert saledge.load(size=160).backend == "toy"


def test_the_load_check_validates_it(monkeypatch):
    predict_frame = ToyBackend._predict_frame

    def predict_inverted(backend, frame):
        prediction = predict_frame(backend, frame)
        return replace(prediction, coarse_map=~prediction.coarse_map)

    monkeypatch.setattr(ToyBackend, "_predict_frame", predict_inverted)
    with pytest.raises(saledge.BackendError, match="the toy back end in fp32 disagrees"):
        saledge.load(backend="toy", size=160)


def test_predict_runs_on_it(cli, photo_path, tmp_path):
    output_path = tmp_path / "map.png"
    assert cli("predict", photo_path, "-o", output_path, "--backend", "toy").status == 0
    assert output_path.exists()


def test_the_benchmark_sweep_measures_it():
    settings = latency.Settings(runs=2, warm_up=0)
    configurations = sweep.Sweep(["mcsnet-lite"], "all", sizes="160").list_configurations(settings)
    (configuration,) = (each for each in configurations if each.backend == "toy")
    assert list(latency.measure_configuration(configuration, settings).stages_ms) == [
        "network",
        "upsample",
    ]


def test_load_and_doctor_report_its_requirements(cli, monkeypatch):
    monkeypatch.setattr(installation, "check_module", lambda name, has_gpu: ("1.0", None))
    assert json.loads(cli("doctor", "--json").out)["backends"]["toy"] == "ready"
    requirement = Requirement("ToyRT", ("toy_runtime",), "from its vendor")
    monkeypatch.setitem(BACKENDS, "toy", replace(TOY_SPEC, requirements=(requirement,)))
    assert json.loads(cli("doctor", "--json").out)["backends"]["toy"] == "needs a working ToyRT"
    with pytest.raises(saledge.BackendError, match=r"needs ToyRT \(from its vendor\)"):
        saledge.load(backend="toy")
