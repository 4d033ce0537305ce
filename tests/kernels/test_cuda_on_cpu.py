"""The emulation must expose the defects that the kernel tests rely on it to expose."""

import numpy as np
import pytest

from tests.emulation.cpu_kernels import bind_launch

SOURCE = """
extern "C" __global__ void reverse(int* values, int with_barrier) {
  DYNAMIC_SHARED(int, tile);
  int* element = values + blockIdx.x * blockDim.x + threadIdx.x;
  tile[threadIdx.x] = *element;
  if (with_barrier) __syncthreads();
  *element = tile[blockDim.x - 1 - threadIdx.x];
}
extern "C" __global__ void __launch_bounds__(96) sum_warps(int* values) {
  if (threadIdx.x >= 64) return;
  int sum = values[threadIdx.x];
  for (int bit = 16; bit; bit /= 2) sum += __shfl_xor_sync(~0u, sum, bit);
  __syncthreads();
  values[threadIdx.x] = sum;
}
"""

pytestmark = pytest.mark.usefixtures("emulated_cupy")


@pytest.mark.parametrize("with_barrier", [True, False])
def test_a_missing_barrier_gives_a_wrong_result(with_barrier):
    values = np.arange(80, dtype=np.int32).reshape(2, 40)
    expected = values[:, ::-1].copy()
    arguments = np.uintp(values.ctypes.data), np.int32(with_barrier)
    bind_launch(SOURCE, "reverse", (2,), (40,), arguments, shared_bytes=160)()
    assert np.array_equal(values, expected) == with_barrier


def test_shuffles_stay_in_their_warp_and_no_barrier_waits_for_a_returned_thread():
    values = np.arange(64, dtype=np.int32)
    bind_launch(SOURCE, "sum_warps", (1,), (96,), [np.uintp(values.ctypes.data)])()
    assert values.tolist() == [496] * 32 + [1520] * 32


def test_arguments_of_the_wrong_size_are_rejected():
    with pytest.raises(AssertionError, match="sizes"):
        bind_launch(SOURCE, "reverse", (1,), (1,), [np.uintp(0), np.int64(1)])()
