// From class scores to classes: for each pixel, and for a whole image.
#include "common.cuh"

// Each pixel's first best class, where a NaN is best, as in NumPy. A lone channel gives 1 above `threshold`, else 0.
// One thread for each pixel; blockIdx.y is the image.
extern "C" __global__ void best_class(const float* scores, int pixels, int classes, int channels_last, float threshold,
                                      int* out) {
  const int pixel = blockIdx.x * blockDim.x + threadIdx.x;
  if (pixel >= pixels) return;
  const long long step = channels_last ? 1 : pixels;
  scores += (long long)blockIdx.y * pixels * classes + (long long)pixel * (channels_last ? classes : 1);
  float best = scores[0];
  int label = classes == 1 && best > threshold;
  for (int other = 1; other < classes && best == best; ++other) {
    const float score = scores[other * step];
    if (!(score <= best)) best = score, label = other;
  }
  out[(long long)blockIdx.y * pixels + pixel] = label;
}

struct Ranked {
  float share;
  int label;
};

__device__ inline bool before(Ranked a, Ranked b) {
  return a.share > b.share || (a.share == b.share && a.label < b.label);
}

// The `count` likeliest classes as rows of class and probability. Ties go to the lower class, and a probability that
// is not finite counts as zero. One warp for each image.
extern "C" __global__ void top_classes(const float* scores, int classes, int probabilities, float* out, int count) {
  scores += (long long)blockIdx.x * classes;
  float peak = scores[0], total = 0;
  for (int label = threadIdx.x; label < classes; label += WARP) peak = maximum(peak, scores[label]);
  for (int step = WARP / 2; step > 0; step /= 2) peak = maximum(peak, __shfl_xor_sync(EVERY_LANE, peak, step));
  for (int label = threadIdx.x; label < classes; label += WARP) total += expf(scores[label] - peak);
  total = warp_sum(total);

  Ranked last = {};
  for (int rank = 0; rank < count; ++rank) {
    Ranked best = {__uint_as_float(0xff800000u), classes};  // Minus infinity.
    for (int label = threadIdx.x; label < classes; label += WARP) {
      const float share = probabilities ? scores[label] : expf(scores[label] - peak) / total;
      const Ranked candidate = {isfinite(share) ? share : 0.0f, label};
      if ((rank == 0 || before(last, candidate)) && before(candidate, best)) best = candidate;
    }
    for (int step = WARP / 2; step > 0; step /= 2) {
      const Ranked other = {__shfl_xor_sync(EVERY_LANE, best.share, step),
                            __shfl_xor_sync(EVERY_LANE, best.label, step)};
      if (before(other, best)) best = other;
    }
    last = best;
    if (threadIdx.x == 0) {
      float* row = out + ((long long)blockIdx.x * count + rank) * 2;
      row[0] = best.label;
      row[1] = best.share;
    }
  }
}
