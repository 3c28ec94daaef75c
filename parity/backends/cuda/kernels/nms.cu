// Greedy non-maximum suppression: exact, the same on every run, and for any number of candidates.
// Rows are x1, y1, x2, y2, score, class and any extras; image i has counts[i] of its `capacity` rows.
#include "common.cuh"

constexpr int RANK_THREADS = 256;
constexpr int WINDOW = 512;

// An integer that falls as the score rises. The two zeros are equal, and NaN comes last.
__device__ inline unsigned sort_key(float score) {
  if (score != score) return 0xffffffffu;
  const unsigned bits = __float_as_uint(score + 0.0f);
  return bits >> 31 ? bits : 0x7fffffffu - bits;
}

// order[r] is the row that ranks r-th by score; ties keep their order. Each thread counts the rows that beat its own,
// which is quadratic but fills the whole card and needs one launch. blockIdx.y is the image.
extern "C" __global__ void rank_rows(const float* rows, const int* counts, int capacity, int columns, int* order) {
  __shared__ unsigned keys[RANK_THREADS];
  const int count = counts[blockIdx.y], first = blockIdx.x * RANK_THREADS, row = first + threadIdx.x;
  if (first >= count) return;
  const float* scores = rows + (long long)blockIdx.y * capacity * columns + 4;
  const unsigned key = row < count ? sort_key(scores[(long long)row * columns]) : 0;
  int rank = 0;
  for (int start = 0; start < count; start += RANK_THREADS) {
    const int size = min(RANK_THREADS, count - start);
    if (threadIdx.x < size) keys[threadIdx.x] = sort_key(scores[(long long)(start + threadIdx.x) * columns]);
    __syncthreads();
    const int earlier = min(max(row - start, 0), size);
    for (int i = 0; i < earlier; ++i) rank += keys[i] <= key;
    for (int i = earlier; i < size; ++i) rank += keys[i] < key;
    __syncthreads();
  }
  if (row < count) order[(long long)blockIdx.y * capacity + rank] = row;
}

struct Box {
  float x1, y1, x2, y2, label;
};

__device__ inline Box read_box(const float* row) { return {row[0], row[1], row[2], row[3], row[5]}; }

// The same operations in the same order as the reference, so an overlap at the threshold falls on the same side.
__device__ inline bool suppresses(const Box& a, const Box& b, float threshold, int class_agnostic) {
  if (!class_agnostic && a.label != b.label) return false;
  const float width = minimum(a.x2, b.x2) - maximum(a.x1, b.x1), height = minimum(a.y2, b.y2) - maximum(a.y1, b.y1);
  const float overlap = maximum(width, 0) * maximum(height, 0);
  const float areas = (a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1);
  return overlap / maximum(areas - overlap, 1e-30f) > threshold;
}

// The first thread of the block that is alive, or -1. Calls alternate `turn`, so one barrier each is enough.
__device__ inline int first_alive(bool alive, int turn) {
  __shared__ unsigned votes[2][WINDOW / WARP];
  const int lane = threadIdx.x % WARP;
  const unsigned mine = __ballot_sync(EVERY_LANE, alive);
  if (lane == 0) votes[turn][threadIdx.x / WARP] = mine;
  __syncthreads();
  const unsigned warps = __ballot_sync(EVERY_LANE, lane < WINDOW / WARP && votes[turn][lane]);
  if (!warps) return -1;
  const int warp = __ffs(warps) - 1;
  return warp * WARP + __ffs(votes[turn][warp]) - 1;
}

// One block for each image walks the candidates best first, a window at a time, with one thread for each.
extern "C" __global__ void __launch_bounds__(WINDOW)
suppress(const float* rows, const int* counts, int capacity, int columns, const int* order, float threshold,
         int class_agnostic, float* kept, int* kept_counts, int limit) {
  __shared__ Box window[WINDOW];
  const int count = counts[blockIdx.x];
  rows += (long long)blockIdx.x * capacity * columns;
  order += (long long)blockIdx.x * capacity;
  kept += (long long)blockIdx.x * limit * columns;
  int total = 0;
  for (int start = 0; start < count && total < limit; start += WINDOW) {
    bool alive = start + threadIdx.x < count;
    const float* row = rows + (alive ? (long long)order[start + threadIdx.x] * columns : 0);
    const Box box = window[threadIdx.x] = read_box(row);
    for (int i = 0; i < total && alive; ++i) {
      alive = !suppresses(read_box(kept + (long long)i * columns), box, threshold, class_agnostic);
    }
    int slot = -1;
    for (; total < limit; ++total) {
      const int best = first_alive(alive, total % 2);
      if (best < 0) break;
      if (best == threadIdx.x) slot = total;
      alive = alive && best != threadIdx.x && !suppresses(window[best], box, threshold, class_agnostic);
    }
    for (int c = 0; slot >= 0 && c < columns; ++c) kept[(long long)slot * columns + c] = row[c];
    __syncthreads();  // The next window reads these rows and overwrites `window`.
  }
  if (threadIdx.x == 0) kept_counts[blockIdx.x] = total;
}

// An oriented box as a Gaussian: its mean, its covariance, and the root of that matrix's determinant.
struct Gaussian {
  float x, y, xx, yy, xy, root, label;
};

__device__ inline Gaussian read_gaussian(const float* row) {
  const float width = row[2] - row[0], height = row[3] - row[1], c = cosf(row[6]), s = sinf(row[6]);
  const float along = width * width / 12, across = height * height / 12;
  return {(row[0] + row[2]) / 2,          (row[1] + row[3]) / 2,    along * c * c + across * s * s,
          along * s * s + across * c * c, (along - across) * c * s, sqrtf(along * across),
          row[5]};
}

__device__ inline float prob_iou(const Gaussian& a, const Gaussian& b) {
  const float dx = a.x - b.x, dy = a.y - b.y, xx = a.xx + b.xx, yy = a.yy + b.yy, xy = a.xy + b.xy;
  const float spread = maximum(xx * yy - xy * xy, 1e-12f);
  const float distance = (xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) / (4 * spread) +
                         logf(spread / maximum(4 * a.root * b.root, 1e-13f)) / 2;
  return 1 - sqrtf(1 - expf(-maximum(distance, 0)));
}

// For oriented boxes, whose angle is in column 6: a row is suppressed by any stronger one, kept or not.
// One block for each image walks the candidates best first, a window at a time, with one thread for each.
extern "C" __global__ void __launch_bounds__(WINDOW)
suppress_oriented(const float* rows, const int* counts, int capacity, int columns, const int* order, float threshold,
                  int class_agnostic, float* kept, int* kept_counts, int limit) {
  __shared__ Gaussian rivals[WINDOW];
  const int count = counts[blockIdx.x];
  rows += (long long)blockIdx.x * capacity * columns;
  order += (long long)blockIdx.x * capacity;
  kept += (long long)blockIdx.x * limit * columns;
  int total = 0;
  for (int start = 0; start < count && total < limit; start += WINDOW) {
    const int rank = start + threadIdx.x;
    bool alive = rank < count;
    const float* row = rows + (alive ? (long long)order[rank] * columns : 0);
    const Gaussian own = read_gaussian(row);
    for (int first = 0; first <= start; first += WINDOW) {
      const int other = first + threadIdx.x;
      if (other < count) rivals[threadIdx.x] = read_gaussian(rows + (long long)order[other] * columns);
      __syncthreads();
      for (int i = 0; alive && i < WINDOW && first + i < rank; ++i) {
        alive = !((class_agnostic || rivals[i].label == own.label) && prob_iou(own, rivals[i]) > threshold);
      }
      __syncthreads();
    }
    const Scan scan = block_scan(alive);
    const int slot = total + scan.before;
    for (int c = 0; alive && slot < limit && c < columns; ++c) kept[(long long)slot * columns + c] = row[c];
    total += scan.total;
  }
  if (threadIdx.x == 0) kept_counts[blockIdx.x] = min(total, limit);
}
