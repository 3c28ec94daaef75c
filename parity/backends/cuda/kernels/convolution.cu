// Two-dimensional convolution as a tiled matrix product, with no tensor cores and a fixed order of summation:
// in FP32 with every bit of the mantissa, and in INT8 with exact 32-bit sums.
//
// For one image and group, out[filter, position] is the sum over `term` (channel, kernel row, kernel column) of
// weights[filter, term] * input[term, position], where the input's matrix is gathered as it is needed.
#include "common.cuh"

constexpr int TILE = 64;   // Filters and positions for each block,
constexpr int EACH = 4;    // and for each thread.
constexpr int DEPTH = 16;  // Terms in shared memory at a time.
constexpr int SIDE = TILE / EACH, THREADS = SIDE * SIDE;

struct Extent {
  int input, output, kernel, stride, pad, dilation;
};

struct Geometry {
  Extent y, x;
  int groups, channels, filters;  // Channels and filters are those of one group.
  int transposed;
};

// The input coordinate that a kernel tap brings to an output coordinate, or -1 if it brings none.
__device__ inline int source(const Extent& extent, int output, int tap, int transposed) {
  int input = output * extent.stride - extent.pad + tap * extent.dilation;
  if (transposed) {
    const int spread = output + extent.pad - tap * extent.dilation;
    input = spread % extent.stride ? -1 : spread / extent.stride;
  }
  return input >= 0 && input < extent.input ? input : -1;
}

__device__ inline float multiply_add(float a, float b, float sum) { return fmaf(a, b, sum); }
__device__ inline int multiply_add(int a, int b, int sum) { return a * b + sum; }

// `input(index)` and `weight(filter, index)` give operands of type Sum; `finish(filter, sum)` gives the output.
// blockIdx.x counts tiles of positions, then groups, then images; blockIdx.y counts tiles of filters.
template <typename Sum, typename Input, typename Weight, typename Finish>
__device__ void convolve(const Geometry& g, Input input, Weight weight, Finish finish, float* out) {
  __shared__ Sum inputs[DEPTH][TILE], weights[DEPTH][TILE + 1];  // The extra column spreads stores over the banks.
  const int positions = g.y.output * g.x.output, tiles = (positions + TILE - 1) / TILE;
  const int taps = g.y.kernel * g.x.kernel, terms = g.channels * taps;
  const long long slab = blockIdx.x / tiles;
  const int first_position = blockIdx.x % tiles * TILE, first_filter = blockIdx.y * TILE;
  const int group_filter = slab % g.groups * g.filters;
  const int column = threadIdx.x % SIDE, row = threadIdx.x / SIDE;
  const int gathered = first_position + threadIdx.x % TILE, y = gathered / g.x.output, x = gathered % g.x.output;

  Sum sums[EACH][EACH] = {};
  for (int first_term = 0; first_term < terms; first_term += DEPTH) {
    for (int k = threadIdx.x / TILE; k < DEPTH; k += THREADS / TILE) {
      const int term = first_term + k, tap = term % taps;
      const int from_y = source(g.y, y, tap / g.x.kernel, g.transposed);
      const int from_x = source(g.x, x, tap % g.x.kernel, g.transposed);
      const bool inside = term < terms && gathered < positions && from_y >= 0 && from_x >= 0;
      const long long plane = slab * g.channels + term / taps;
      inputs[k][threadIdx.x % TILE] = inside ? input((plane * g.y.input + from_y) * g.x.input + from_x) : 0;
    }
    for (int f = threadIdx.x / DEPTH; f < TILE; f += THREADS / DEPTH) {
      const int term = first_term + threadIdx.x % DEPTH, filter = group_filter + first_filter + f;
      const bool inside = term < terms && first_filter + f < g.filters;
      weights[threadIdx.x % DEPTH][f] = inside ? weight(filter, (long long)filter * terms + term) : 0;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      for (int i = 0; i < EACH; ++i) {
        for (int j = 0; j < EACH; ++j) {
          sums[i][j] = multiply_add(weights[k][row + i * SIDE], inputs[k][column + j * SIDE], sums[i][j]);
        }
      }
    }
    __syncthreads();
  }

  for (int i = 0; i < EACH; ++i) {
    for (int j = 0; j < EACH; ++j) {
      const int filter = first_filter + row + i * SIDE, position = first_position + column + j * SIDE;
      if (filter < g.filters && position < positions) {
        out[(slab * g.filters + filter) * positions + position] = finish(group_filter + filter, sums[i][j]);
      }
    }
  }
}

// `bias` may be null.
extern "C" __global__ void __launch_bounds__(THREADS)
convolve_fp32(Geometry geometry, const float* input, const float* weights, const float* bias, float* out) {
  convolve<float>(
      geometry, [=](long long index) { return input[index]; }, [=](int, long long index) { return weights[index]; },
      [=](int filter, float sum) { return bias ? sum + bias[filter] : sum; }, out);
}

// The input has one zero point and scale; the weights have one of each for every filter. Padding is the zero point.
extern "C" __global__ void __launch_bounds__(THREADS)
convolve_int8(Geometry geometry, const signed char* input, const int* input_zero, const float* input_scale,
              const signed char* weights, const int* weight_zeros, const float* weight_scales, const float* bias,
              float* out) {
  const int zero = *input_zero;
  const float scale = *input_scale;
  convolve<int>(
      geometry, [=](long long index) { return input[index] - zero; },
      [=](int filter, long long index) { return weights[index] - weight_zeros[filter]; },
      [=](int filter, int sum) { return sum * (scale * weight_scales[filter]) + (bias ? bias[filter] : 0.0f); }, out);
}
