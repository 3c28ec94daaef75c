// How many pairs of tensors differ, in one pass over their elements.
//
// A tensor is cut into runs that each lie in one channel, and runs into pieces. `scan_pieces` gives each piece to a
// warp; `fold_pieces` adds each pair's pieces to its running totals. No atomics, so the sums are the same every time.
#include <cuda_fp16.h>

#include "common.cuh"

constexpr int SCAN_THREADS = 128;
constexpr int FOLD_THREADS = 1024;

enum Type { FLOAT32, FLOAT16, BFLOAT16, FLOAT64 };

// Over the elements that are finite on both sides. Doubles hold the counts and the index exactly.
struct Sums {
  double absolute_error, squared_error, reference_squares, actual_squares, products;
  double max_error;  // -1 until an element has been seen.
  double reference_peak, skipped, reference_nonfinite, actual_nonfinite, worst_index;
};

// Starts as zeros, and is followed in memory by the squared error of each channel.
struct Totals {
  Sums sums;
  double worst_reference, worst_actual;
  double worst_image;  // Counted from 1; 0 until an element has been seen.
};

struct Pair {
  const void *reference, *actual;
  long long reference_type, actual_type;
  long long runs, run_length, channels;
  long long first_piece;
  Totals* totals;
};

__device__ inline Sums nothing() { return {0, 0, 0, 0, 0, -1, 0, 0, 0, 0, 0}; }

__device__ inline void add_sums(Sums& to, const Sums& more) {
  to.absolute_error += more.absolute_error;
  to.squared_error += more.squared_error;
  to.reference_squares += more.reference_squares;
  to.actual_squares += more.actual_squares;
  to.products += more.products;
  to.reference_peak = fmax(to.reference_peak, more.reference_peak);
  to.skipped += more.skipped;
  to.reference_nonfinite += more.reference_nonfinite;
  to.actual_nonfinite += more.actual_nonfinite;
}

// Two parts of one tensor. Of equal errors, the first counts as the worst.
__device__ inline void merge(Sums& to, const Sums& more) {
  add_sums(to, more);
  if (more.max_error > to.max_error || (more.max_error == to.max_error && more.worst_index < to.worst_index)) {
    to.max_error = more.max_error;
    to.worst_index = more.worst_index;
  }
}

__device__ inline Sums warp_merge(Sums sums) {
  for (int step = WARP / 2; step > 0; step /= 2) {
    const auto other = [step](double value) { return __shfl_xor_sync(EVERY_LANE, value, step); };
    merge(sums, {other(sums.absolute_error), other(sums.squared_error), other(sums.reference_squares),
                 other(sums.actual_squares), other(sums.products), other(sums.max_error), other(sums.reference_peak),
                 other(sums.skipped), other(sums.reference_nonfinite), other(sums.actual_nonfinite),
                 other(sums.worst_index)});
  }
  return sums;
}

// What one lane has seen of its piece.
template <typename Real>
struct Lane {
  Sums sums = nothing();
  Real peak = 0;
  int worst = 0, skipped = 0, reference_nonfinite = 0, actual_nonfinite = 0;

  __device__ void add(Real reference, Real actual, int index) {
    if (!isfinite(reference) || !isfinite(actual)) {
      ++skipped;
      reference_nonfinite += !isfinite(reference);
      actual_nonfinite += !isfinite(actual);
      return;
    }
    const double a = reference, b = actual, error = fabs(b - a);
    sums.absolute_error += error;
    sums.squared_error = fma(error, error, sums.squared_error);
    sums.reference_squares = fma(a, a, sums.reference_squares);
    sums.actual_squares = fma(b, b, sums.actual_squares);
    sums.products = fma(a, b, sums.products);
    peak = fmax(peak, fabs(reference));
    if (error > sums.max_error) sums.max_error = error, worst = index;
  }

  __device__ Sums finish(long long start) {
    sums.reference_peak = peak;
    sums.skipped = skipped;
    sums.reference_nonfinite = reference_nonfinite;
    sums.actual_nonfinite = actual_nonfinite;
    sums.worst_index = start + worst;
    return sums;
  }
};

struct Bfloat16 {
  unsigned short bits;
};

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(__half value) { return __half2float(value); }
__device__ inline float widen(Bfloat16 value) { return __uint_as_float((unsigned)value.bits << 16); }

__device__ inline double element(const void* tensor, long long type, long long index) {
  if (type == FLOAT32) return ((const float*)tensor)[index];
  if (type == FLOAT16) return widen(((const __half*)tensor)[index]);
  if (type == BFLOAT16) return widen(((const Bfloat16*)tensor)[index]);
  return ((const double*)tensor)[index];
}

// Any two types, at any alignment.
__device__ Sums scan_singly(const Pair& pair, long long start, int length) {
  Lane<double> lane;
  for (int i = threadIdx.x % WARP; i < length; i += WARP) {
    lane.add(element(pair.reference, pair.reference_type, start + i),
             element(pair.actual, pair.actual_type, start + i), i);
  }
  return lane.finish(start);
}

template <typename T>
struct alignas(4 * sizeof(T)) Four {
  T value[4];
};

// Wide loads, several in flight at once: the memory's full bandwidth needs both.
template <typename A, typename B>
__device__ Sums scan_by_fours(const Pair& pair, long long start, int length) {
  constexpr int IN_FLIGHT = 4;
  const auto* reference = (const Four<A>*)((const A*)pair.reference + start);
  const auto* actual = (const Four<B>*)((const B*)pair.actual + start);
  if (length % 4 || (size_t)reference % sizeof(Four<A>) || (size_t)actual % sizeof(Four<B>)) {
    return scan_singly(pair, start, length);
  }
  Lane<float> lane;
  const int fours = length / 4;
  for (int first = threadIdx.x % WARP; first < fours; first += IN_FLIGHT * WARP) {
    Four<A> a[IN_FLIGHT];
    Four<B> b[IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const int at = min(first + k * WARP, fours - 1);
      a[k] = reference[at];
      b[k] = actual[at];
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const int at = first + k * WARP;
      if (at >= fours) break;
#pragma unroll
      for (int j = 0; j < 4; ++j) lane.add(widen(a[k].value[j]), widen(b[k].value[j]), 4 * at + j);
    }
  }
  return lane.finish(start);
}

__device__ inline Sums scan(const Pair& pair, long long start, int length) {
  const auto types = [&](Type a, Type b) { return pair.reference_type == a && pair.actual_type == b; };
  if (types(FLOAT32, FLOAT32)) return scan_by_fours<float, float>(pair, start, length);
  if (types(FLOAT32, FLOAT16)) return scan_by_fours<float, __half>(pair, start, length);
  if (types(FLOAT32, BFLOAT16)) return scan_by_fours<float, Bfloat16>(pair, start, length);
  return scan_singly(pair, start, length);
}

__device__ inline long long pieces_in_run(const Pair& pair, int piece_length) {
  return (pair.run_length + piece_length - 1) / piece_length;
}

extern "C" __global__ void __launch_bounds__(SCAN_THREADS)
scan_pieces(const Pair* pairs, int pair_count, int piece_length, long long piece_count, Sums* pieces) {
  const long long piece = ((long long)blockIdx.x * SCAN_THREADS + threadIdx.x) / WARP;
  if (piece >= piece_count) return;
  int low = 0;
  for (int high = pair_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (pairs[middle].first_piece <= piece ? low : high) = middle;
  }
  const Pair pair = pairs[low];
  const long long within = piece - pair.first_piece, in_run = pieces_in_run(pair, piece_length);
  const long long offset = within % in_run * piece_length;
  const int length = min((long long)piece_length, pair.run_length - offset);
  const Sums sums = warp_merge(scan(pair, within / in_run * pair.run_length + offset, length));
  if (threadIdx.x % WARP == 0) pieces[piece] = sums;
}

// Each channel is summed by a warp if it has many pieces, and otherwise by one thread.
__device__ void fold_channels(const Pair& pair, const Sums* pieces, long long in_run) {
  double* squares = (double*)(pair.totals + 1);
  const long long count = pair.runs / pair.channels * in_run;
  const int team = count >= WARP ? WARP : 1, member = threadIdx.x % team;
  for (long long channel = threadIdx.x / team; channel < pair.channels; channel += FOLD_THREADS / team) {
    double sum = 0;
    for (long long i = member; i < count; i += team) {
      sum += pieces[(i / in_run * pair.channels + channel) * in_run + i % in_run].squared_error;
    }
    if (team == WARP) sum = warp_sum(sum);
    if (member == 0) squares[channel] += sum;
  }
}

// One block for each pair. No two pairs of a launch may share their totals.
extern "C" __global__ void __launch_bounds__(FOLD_THREADS)
fold_pieces(const Pair* pairs, int piece_length, const Sums* pieces, int image) {
  __shared__ Sums by_warp[FOLD_THREADS / WARP];
  const Pair pair = pairs[blockIdx.x];
  const long long in_run = pieces_in_run(pair, piece_length);
  pieces += pair.first_piece;
  if (pair.channels) fold_channels(pair, pieces, in_run);

  Sums sums = nothing();
  for (long long i = threadIdx.x; i < pair.runs * in_run; i += FOLD_THREADS) merge(sums, pieces[i]);
  sums = warp_merge(sums);
  if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = sums;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < FOLD_THREADS / WARP; ++warp) merge(sums, by_warp[warp]);

  Totals& totals = *pair.totals;
  add_sums(totals.sums, sums);
  if (sums.max_error > (totals.worst_image ? totals.sums.max_error : -1)) {
    totals.sums.max_error = sums.max_error;
    totals.sums.worst_index = sums.worst_index;
    totals.worst_reference = element(pair.reference, pair.reference_type, (long long)sums.worst_index);
    totals.worst_actual = element(pair.actual, pair.actual_type, (long long)sums.worst_index);
    totals.worst_image = image;
  }
}
