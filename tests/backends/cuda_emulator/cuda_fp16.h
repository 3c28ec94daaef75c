// Just enough of CUDA for a C++ compiler to run the kernels' logic on a CPU. This is an emulation: each thread of a
// block is a coroutine, and they take turns from barrier to barrier. It says nothing of real concurrency.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
using std::fabs, std::fma, std::fmax, std::isfinite, std::max, std::min;

struct Index {
  unsigned x, y, z;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

// Saves the registers that a call must preserve, and continues on another stack (x86-64, System V).
extern "C" void switch_stack(void** from, void* to);
asm(".text; .local switch_stack; switch_stack: push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");

namespace emulator {
struct Barrier {
  int alive, waiting, round;
};
alignas(16) static char stacks[1024][1 << 14];
static void *saved[1024], *scheduler, **arguments;
static void (*body)();
static Barrier block, warps[32];
static int thread;
static uint64_t mail[2][1024];

inline void wait(Barrier& barrier) {
  const int round = barrier.round;
  for (++barrier.waiting; barrier.round == round; switch_stack(&saved[thread], scheduler)) {
    if (barrier.waiting == barrier.alive) return barrier.waiting = 0, void(++barrier.round);
  }
}

// Posts this lane's value, and returns those of its whole warp.
template <typename T>
const uint64_t* exchange(T value) {
  uint64_t* slots = mail[warps[thread / 32].round % 2];
  memcpy(slots + thread, &value, sizeof value);
  wait(warps[thread / 32]);
  return slots + thread / 32 * 32;
}

template <typename T>
T shuffle(T value, int lane) {
  const uint64_t* slots = exchange(value);
  if (lane >= 0) memcpy(&value, slots + lane, sizeof value);
  return value;
}

inline void start() {
  body();
  --block.alive, --warps[thread / 32].alive;
  void* unused;
  saved[thread] = nullptr;
  switch_stack(&unused, scheduler);
}

// Odd launches run blocks and threads backwards, so that a result which depends on their order shows it.
inline void launch(void (*kernel)(), const unsigned* sizes, void** values) {
  body = kernel, arguments = values;
  gridDim = {sizes[0], sizes[1], sizes[2]}, blockDim = {sizes[3], sizes[4], sizes[5]};
  const unsigned blocks = gridDim.x * gridDim.y * gridDim.z, threads = blockDim.x * blockDim.y * blockDim.z;
  const bool backwards = sizes[6] % 2;
  const auto unravel = [](unsigned i, Index size) { return Index{i % size.x, i / size.x % size.y, i / size.x / size.y}; };
  for (unsigned b = 0; b < blocks; ++b) {
    blockIdx = unravel(backwards ? blocks - 1 - b : b, gridDim);
    block = {int(threads), 0, 0};
    for (unsigned t = 0; t < threads; ++t) {
      warps[t / 32] = {int(t % 32 + 1), 0, 0};
      void** top = (void**)(stacks[t] + sizeof stacks[t] - t % 32 * 64);  // Staggered, to spread over the cache.
      top[-2] = (void*)start;
      saved[t] = top - 8;
    }
    while (block.alive) {
      for (unsigned t = 0; t < threads; ++t) {
        thread = backwards ? threads - 1 - t : t;
        if (saved[thread]) threadIdx = unravel(thread, blockDim), switch_stack(&scheduler, saved[thread]);
      }
    }
  }
}

template <typename... T, size_t... I>
void call(void (*kernel)(T...), std::index_sequence<I...>) {
  kernel(*(T*)arguments[I]...);
}
template <typename... T>
void call(void (*kernel)(T...)) {
  call(kernel, std::index_sequence_for<T...>{});
}
}  // namespace emulator

#define EMULATE(name) \
  extern "C" void emulate_##name(const unsigned* sizes, void** values) { \
    emulator::launch([] { emulator::call(name); }, sizes, values); \
  }

inline void __syncthreads() { emulator::wait(emulator::block); }
template <typename T>
T __shfl_xor_sync(unsigned, T value, int step) {
  return emulator::shuffle(value, emulator::thread % 32 ^ step);
}
template <typename T>
T __shfl_up_sync(unsigned, T value, int step) {
  return emulator::shuffle(value, emulator::thread % 32 - step);
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  const uint64_t* slots = emulator::exchange(uint64_t(vote));
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= slots[lane] << lane;
  return votes;
}
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int atomicAdd(int* to, int more) { return std::exchange(*to, *to + more); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

struct __half {
  unsigned short bits;
};
inline float __half2float(__half value) {
  const int exponent = value.bits >> 10 & 31, fraction = value.bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                    : ldexpf(fraction + (exponent ? 1024 : 0), max(exponent, 1) - 25);
  return value.bits >> 15 ? -size : size;
}
