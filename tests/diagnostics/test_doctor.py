import json

import numpy as np
import pytest

from saledge.core import jetson
from saledge.diagnostics import installation
from saledge.diagnostics.diagnosis import diagnose_installation
from saledge.diagnostics.installation import GpuInfo, Installation

REQUIRED_VERSIONS = dict.fromkeys(installation.MODULES, "1.26.4")
DESKTOP = {"python": "3.12.3", "driver_cuda": "12.8"}
JETPACK_6 = {"python": "3.10.12", "driver_cuda": "12.6", "jetson_linux": "36.4.3"}
TOOLKIT_12 = ["nvidia-cuda-nvrtc-cu12", "nvidia-cuda-runtime-cu12"]


def create_installation(system, modules=None, capability="8.9", **fields):
    versions = REQUIRED_VERSIONS | {"cupy": "13.6.0", "tensorrt": "10.3.0"} | (modules or {})
    return Installation(system, [GpuInfo("a GPU", capability)], versions, **fields)


@pytest.mark.parametrize("system", [DESKTOP, JETPACK_6])
def test_valid_installation_has_no_problems(system):
    report = diagnose_installation(
        create_installation(system, distributions=["cupy-cuda12x", "tensorrt"])
    )
    assert (report.auto, report.problems) == ("tensorrt", [])


@pytest.mark.parametrize(
    ("state", "auto", "remediation"),
    [
        (
            create_installation(DESKTOP, distributions=["opencv-python", "opencv-python-headless"]),
            "tensorrt",
            "uninstall -y opencv-python opencv-python-headless && pip install opencv-python",
        ),
        (
            create_installation(JETPACK_6, distributions=["opencv-python"]),
            "tensorrt",
            "--system-site-packages",
        ),
        (
            create_installation(
                DESKTOP, distributions=["cupy-cuda13x"], failures={"cupy": "old driver"}
            ),
            "cpu",
            "pip uninstall -y cupy-cuda13x && pip install 'saledge[cuda12]'",
        ),
        (
            create_installation(
                DESKTOP,
                {"cupy": "14.3.0"},
                distributions=["cupy-cuda12x", *TOOLKIT_12],
                failures={"cupy": "no libnvrtc"},
            ),
            "cpu",
            "cupy-cuda12x[ctk]",
        ),
        (create_installation(DESKTOP, {"cupy": None}), "cpu", "pip install 'saledge[cuda12]'"),
        (
            create_installation(JETPACK_6, failures={"cupy": "no libnvrtc"}),
            "cpu",
            "install nvidia-jetpack",
        ),
        (
            create_installation(
                DESKTOP,
                {"tensorrt": None, "tensorrt_rtx": "1.7"},
                distributions=["tensorrt-rtx-cu13"],
            ),
            "cpu",
            "install --upgrade tensorrt-cu12",
        ),
        (
            create_installation(DESKTOP, distributions=["cupy-cuda12x", "cupy-cuda13x"]),
            "tensorrt",
            "uninstall",
        ),
        (create_installation(JETPACK_6, {"cupy": None}), "cpu", "pip install 'cupy-cuda12x<14'"),
        (create_installation(JETPACK_6, {"numpy": "2.2.6"}), "tensorrt", "numpy<2"),
        (create_installation(JETPACK_6, {"tensorrt": "8.6.2"}), "cpu", "JetPack 6.1 or later"),
        (
            create_installation(JETPACK_6, distributions=["tensorrt-cu12"]),
            "tensorrt",
            "uninstall -y tensorrt",
        ),
        (
            create_installation(
                DESKTOP, {"tensorrt": None, "tensorrt_rtx": "1.7", "torch": "2.6"}, "9.0"
            ),
            "cuda",
            "install --upgrade tensorrt-cu12",
        ),
        (
            create_installation(
                DESKTOP, distributions=["tensorrt-cu13"], failures={"tensorrt": "null"}
            ),
            "cpu",
            "pip uninstall -y tensorrt-cu13 && pip install tensorrt-cu12",
        ),
        (create_installation(DESKTOP, {"onnxruntime": None}), None, "reinstall onnxruntime"),
        (
            create_installation(
                JETPACK_6 | {"power_mode": "7W"}, fastest_power_mode=(2, "MAXN_SUPER")
            ),
            "tensorrt",
            "sudo nvpmodel -m 2",
        ),
        (
            create_installation(
                JETPACK_6, failures={"onnxruntime": "status -6"}, fastest_power_mode=(0, "MAXN")
            ),
            None,
            "cores off: sudo nvpmodel -m 0",
        ),
        (Installation(DESKTOP, [], REQUIRED_VERSIONS), "cpu", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_each_fault_has_one_remediation(state, auto, remediation):
    report = diagnose_installation(state)
    assert report.auto == auto
    assert [remediation in problem.mend for problem in report.problems] == [True]


@pytest.mark.parametrize(
    ("major", "cupy_version", "toolkit", "expected"),
    [
        (12, "14.3.0", [], "nvidia-cuda-nvrtc-cu12 and nvidia-cuda-runtime-cu12"),
        (12, "13.6.0", TOOLKIT_12, "CuPy 14 or later"),
        (13, "14.3.0", ["nvidia-cuda-nvrtc", *TOOLKIT_12], "nvidia-cuda-runtime"),
    ],
)
def test_a_missing_toolkit_extra_is_named(major, cupy_version, toolkit, expected):
    state = create_installation(
        DESKTOP | {"driver_cuda": f"{major}.0"},
        {"cupy": cupy_version},
        distributions=[f"cupy-cuda{major}x", *toolkit],
        failures={"cupy": "no libnvrtc"},
    )
    (problem,) = diagnose_installation(state).problems
    assert problem.what.endswith(f"cuda{major} extra is not installed: it requires {expected}")
    assert problem.mend == f"pip install 'saledge[cuda{major}]'"


def test_a_jetsons_files_are_read(tmp_path, monkeypatch):
    modes = ["0 NAME=15W", "1 NAME=25W", "2 NAME=MAXN_SUPER"]
    files = {
        "BOARD": "NVIDIA Jetson Orin Nano Developer Kit\0",
        "RELEASE": "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic\n",
        "POWER_MODES": "".join(f"< POWER_MODEL ID={mode} >\nGPU MAX_FREQ 1\n" for mode in modes),
        "POWER_STATUS": "pmode:0001",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(jetson, name, tmp_path / name)
    assert jetson.get_board_name() == "NVIDIA Jetson Orin Nano Developer Kit"
    assert (jetson.get_linux_release(), jetson.get_power_mode()) == ("36.4.3", "25W")
    assert jetson.get_fastest_power_mode() == (2, "MAXN_SUPER")


@pytest.mark.parametrize(
    ("source", "failure"),
    [
        ("raise ImportError('no libx.so')", "no libx.so"),
        (
            "class CompileException(Exception): ...\nraise CompileException('no header')",
            "no header",
        ),
        ("import os; os._exit(3)", "status 3"),
    ],
)
def test_broken_module_is_reported_without_a_crash(cli, tmp_path, monkeypatch, source, failure):
    (tmp_path / "broken.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(installation, "MODULES", ("numpy", "broken"))
    monkeypatch.setattr(installation, "list_optional_modules", list)
    finished = cli("doctor", "--json")
    report = json.loads(finished.out)
    assert finished.status == 1 and failure in report["failures"]["broken"]
    assert report["modules"]["numpy"] == np.__version__
    assert "error: broken fails" in cli("doctor").out
