// Runs unchanged .cu sources on a CPU. Compile with
//     g++ -std=c++20 -fno-strict-aliasing -I kernels/cpu -include cuda_on_cpu.h
// and call cuda_on_cpu::launch(kernel, grid, block, shared_bytes, arguments...).
//
// Blocks run one after another. A block's threads are fibers, each of which runs until it meets a
// barrier or a shuffle: first to last in even blocks, and last to first in odd ones, so a missing
// barrier shows as a wrong result. This proves a kernel's arithmetic, indexing and alignment. It
// says nothing about its speed, or about races between blocks.
#pragma once

#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define DYNAMIC_SHARED(type, name) \
  type* const name = reinterpret_cast<type*>(cuda_on_cpu::dynamic_shared)

struct dim3 {
  unsigned x = 1, y = 1, z = 1;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

// Static, as is all the state here: two libraries in one process must not share it.
static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace cuda_on_cpu {
namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 64 << 10, MAX_SHARED_BYTES = 64 << 10;

void require(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "cuda_on_cpu: %s\n", message);
  std::abort();
}

// As on a GPU, a thread that has returned is no longer waited for.
struct Barrier {
  unsigned live = 0, waiting = 0, round = 0;

  void release_if_full() {
    if (waiting == live) waiting = 0, ++round;
  }
  void leave() { --live, release_if_full(); }
};

struct Fiber {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  const Barrier* barrier;
  unsigned round;
  bool finished;
};

std::vector<std::unique_ptr<Fiber>> fibers;
Fiber* running;
ucontext_t scheduler;
std::function<void()> body;
unsigned threads, started;
bool is_reversed;
Barrier block_barrier, warp_barriers[MAX_THREADS / WARP];
unsigned long long shuffle_slots[MAX_THREADS];
unsigned char* dynamic_shared;

unsigned get_thread_rank() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

void wait_at(Barrier& barrier) {
  const dim3 saved_index = threadIdx;
  running->barrier = &barrier, running->round = barrier.round;
  ++barrier.waiting, barrier.release_if_full();
  swapcontext(&running->context, &scheduler);
  threadIdx = saved_index;
}

// A fiber continues with the next thread, so a kernel with no barrier needs no context switch.
void run_threads() {
  while (started < threads) {
    const unsigned rank = is_reversed ? threads - ++started : started++;
    threadIdx = {rank % blockDim.x, rank / blockDim.x % blockDim.y, rank / blockDim.x / blockDim.y};
    body();
    block_barrier.leave(), warp_barriers[rank / WARP].leave();
  }
  running->finished = true;
}

void start_fiber(size_t index) {
  if (index == fibers.size()) fibers.push_back(std::make_unique<Fiber>());
  running = fibers[index].get();
  running->finished = false;
  getcontext(&running->context);
  running->context.uc_stack = {running->stack.get(), 0, STACK_BYTES};
  running->context.uc_link = &scheduler;
  makecontext(&running->context, run_threads, 0);
  swapcontext(&scheduler, &running->context);
}

void run_block() {
  block_barrier = {threads};
  for (unsigned first = 0; first < threads; first += WARP)
    warp_barriers[first / WARP] = {std::min(WARP, threads - first)};
  size_t used = started = 0;
  while (started < threads) start_fiber(used++);
  while (block_barrier.live) {
    bool has_progressed = false;
    for (size_t index = 0; index < used; ++index) {
      running = fibers[index].get();
      if (running->finished || running->barrier->round == running->round) continue;
      has_progressed = true;
      swapcontext(&scheduler, &running->context);
    }
    require(has_progressed, "deadlock: threads wait at different barriers");
  }
}

// Every lane of the warp that has not returned must take part.
template <class T>
T read_lane(T value, unsigned lane) {
  const unsigned rank = get_thread_rank();
  std::memcpy(&shuffle_slots[rank], &value, sizeof value);
  wait_at(warp_barriers[rank / WARP]);
  std::memcpy(&value, &shuffle_slots[rank - rank % WARP + lane], sizeof value);
  wait_at(warp_barriers[rank / WARP]);
  return value;
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
            Arguments... arguments) {
  threads = block.x * block.y * block.z;
  require(threads && threads <= MAX_THREADS && block.z <= 64, "invalid block");
  require(grid.x && grid.y && grid.z && std::max(grid.y, grid.z) < 65536, "invalid grid");
  require(shared_bytes <= MAX_SHARED_BYTES, "more shared memory than sm_75 has");
  const std::unique_ptr<unsigned char[]> shared(new unsigned char[shared_bytes]);
  gridDim = grid, blockDim = block, dynamic_shared = shared.get(), is_reversed = false;
  body = [&] { kernel(arguments...); };
  for (unsigned z = 0; z < grid.z; ++z)
    for (unsigned y = 0; y < grid.y; ++y)
      for (unsigned x = 0; x < grid.x; ++x) {
        std::memset(dynamic_shared, 0xff, shared_bytes);  // NaN, in every float type
        blockIdx = {x, y, z};
        run_block();
        is_reversed = !is_reversed;
      }
}

// Launches as the driver does, from pointers to the arguments. False if their sizes do not fit.
template <class... Parameters>
bool launch_packed(void (*kernel)(Parameters...), const dim3* shape, size_t shared_bytes,
                   void** arguments, const size_t* sizes, size_t count) {
  if (std::vector<size_t>{sizeof(Parameters)...} != std::vector<size_t>(sizes, sizes + count))
    return false;
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    launch(kernel, shape[0], shape[1], shared_bytes,
           *static_cast<Parameters*>(arguments[Index])...);
  }(std::index_sequence_for<Parameters...>{});
  return true;
}

}  // namespace
}  // namespace cuda_on_cpu

static inline void __syncthreads() { cuda_on_cpu::wait_at(cuda_on_cpu::block_barrier); }

static inline void __syncwarp(unsigned = ~0u) {
  cuda_on_cpu::wait_at(cuda_on_cpu::warp_barriers[cuda_on_cpu::get_thread_rank() / 32]);
}

template <class T>
static T __shfl_sync(unsigned, T value, int lane) {
  return cuda_on_cpu::read_lane(value, lane & 31);
}

template <class T>
static T __shfl_xor_sync(unsigned, T value, int bits) {
  return cuda_on_cpu::read_lane(value, (cuda_on_cpu::get_thread_rank() ^ bits) % 32);
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __expf(float value) noexcept { return expf(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float value) { return fminf(fmaxf(value, 0.0f), 1.0f); }
inline int __float2int_rn(float value) { return static_cast<int>(lrintf(value)); }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (1ull * high << 32 | low) >> (shift & 31);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int index = 0; index < 4; ++index)
    result |= ((1ull * high << 32 | low) >> 8 * (selector >> 4 * index & 7) & 255) << 8 * index;
  return result;
}

inline unsigned __dp2a_lo(unsigned shorts, unsigned bytes, unsigned sum) {
  return sum + (shorts & 65535) * (bytes & 255) + (shorts >> 16) * (bytes >> 8 & 255);
}

inline unsigned __dp2a_hi(unsigned shorts, unsigned bytes, unsigned sum) {
  return __dp2a_lo(shorts, bytes >> 16, sum);
}
