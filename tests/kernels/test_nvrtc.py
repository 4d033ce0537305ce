"""The real CuPy compiles every kernel and takes every kind of argument, as far as needs no GPU."""

import io
import re
from types import SimpleNamespace

import numpy as np
import pytest

from saledge.backends import registry
from saledge.backends.gpu.arrays import DeviceArray
from saledge.backends.gpu.device import wrap_external_stream
from saledge.backends.gpu.kernels import OPTIONS, Kernel, read_kernel_source, to_struct_argument
from saledge.core.bundled import get_bundled_directory

STEMS = sorted(path.stem for path in get_bundled_directory("kernels").glob("*.cu"))


class Compiled(Exception):
    pass


def stop_before_loading(binary):
    raise Compiled(binary)


@pytest.mark.parametrize("stem", STEMS)
def test_kernel_compiles_for_orin_without_a_warning_or_a_spill(stem, monkeypatch):
    cupy = pytest.importorskip("cupy")
    # Only the steps that ask the driver are replaced, so the flags and headers are RawModule's own.
    module = SimpleNamespace(load=stop_before_loading, _set_mapping=lambda mapping: None)
    for name, stub in {
        "_get_arch": lambda: "87",
        "_get_arch_for_options_for_nvrtc": lambda arch: ("-arch=sm_87", "cubin"),
        "function": SimpleNamespace(Module=lambda: module),
    }.items():
        monkeypatch.setattr(cupy.cuda.compiler, name, stub)
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    log, options = io.StringIO(), (*OPTIONS, "--ptxas-options=-v")
    with pytest.raises(Compiled) as compiled:
        cupy._core.raw._get_raw_module.__wrapped__(
            read_kernel_source(stem), None, options, "nvrtc", False, False, False, None, log
        )
    assert compiled.value.args[0].startswith(b"\x7fELF")
    assert "warning" not in log.getvalue()
    assert set(re.findall(r"(\d+) bytes spill", log.getvalue())) == {"0"}


@pytest.mark.skipif(registry.get_gpu_count() > 0, reason="a GPU would be asked to launch nothing")
def test_launch_arguments_reach_the_driver():
    cupy = pytest.importorskip("cupy")
    function = cupy.cuda.Function.__new__(cupy.cuda.Function)
    kernel = Kernel(function, wrap_external_stream)
    array = DeviceArray.contiguous(256, (1,), np.uint8, None)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
        kernel(
            (1,), (32, 8), (array, None, 3, 0.5, np.uintp(8), to_struct_argument(bytes(3072))), 1234
        )
    with pytest.raises(TypeError):
        kernel((1,), (1,), (np.zeros(2),), 1234)


def test_a_source_is_one_text_that_changes_with_its_headers():
    source = read_kernel_source("colour", {"TILE": 8})
    assert source.startswith("#define TILE 8\n")
    assert '#include "' not in source
    assert source.count("#define ALL_LANES") == 1
