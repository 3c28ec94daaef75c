// Shared by the kernels in this folder. Blocks are one-dimensional and hold whole warps.
#pragma once

constexpr int WARP = 32;
constexpr unsigned EVERY_LANE = 0xffffffffu;

// As NumPy's minimum and maximum: a NaN on either side comes out, where fminf and fmaxf would drop it.
__device__ inline float minimum(float a, float b) { return a < b || a != a ? a : b; }
__device__ inline float maximum(float a, float b) { return a > b || a != a ? a : b; }

__device__ inline float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// The sum over a warp, in every lane.
template <typename T>
__device__ inline T warp_sum(T value) {
  for (int step = WARP / 2; step > 0; step /= 2) value += __shfl_xor_sync(EVERY_LANE, value, step);
  return value;
}

struct Scan {
  int before;  // The sum over the threads before this one.
  int total;
};

// A running sum over the block. Every thread must call it.
__device__ inline Scan block_scan(int value) {
  __shared__ int warp_totals[WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  int running = value;
  for (int step = 1; step < WARP; step *= 2) {
    const int earlier = __shfl_up_sync(EVERY_LANE, running, step);
    if (lane >= step) running += earlier;
  }
  if (lane == WARP - 1) warp_totals[warp] = running;
  __syncthreads();
  Scan scan = {running - value, 0};
  for (int other = 0; other < blockDim.x / WARP; ++other) {
    if (other < warp) scan.before += warp_totals[other];
    scan.total += warp_totals[other];
  }
  __syncthreads();  // The next call writes warp_totals again.
  return scan;
}
