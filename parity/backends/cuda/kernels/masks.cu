// Instance masks: a box's coefficients times the prototypes, upsampled bilinearly, cut at zero and cropped to the box.

// The two prototype cells around a pixel's centre, along one axis.
struct Between {
  int low, high;
  float fraction;
};

__device__ inline Between between(int pixel, int pixels, int cells) {
  const float centre = fmaxf((float)((pixel + 0.5) * cells / pixels - 0.5), 0.0f);
  const int low = min((int)centre, cells - 1);
  return {low, min(low + 1, cells - 1), centre - low};
}

// A NaN edge counts as zero.
__device__ inline bool within(int pixel, float low, float high) { return !(pixel < low) && pixel < high; }

// Rows are x1, y1, x2, y2, score, class, then `depth` coefficients. One thread for each pixel; blockIdx.y is the row.
extern "C" __global__ void paint_masks(const float* rows, const float* prototypes, int depth, int grid_height,
                                       int grid_width, unsigned char* out, int height, int width) {
  const int position = blockIdx.x * blockDim.x + threadIdx.x, y = position / width, x = position % width;
  if (y >= height) return;
  const float* row = rows + (long long)blockIdx.y * (6 + depth);
  float logit = 0;
  if (within(x, row[0], row[2]) && within(y, row[1], row[3])) {
    const Between down = between(y, height, grid_height), across = between(x, width, grid_width);
    for (int k = 0; k < depth; ++k) {
      const float* upper = prototypes + (k * grid_height + down.low) * grid_width;
      const float* lower = prototypes + (k * grid_height + down.high) * grid_width;
      const float above = upper[across.low] * (1 - across.fraction) + upper[across.high] * across.fraction;
      const float below = lower[across.low] * (1 - across.fraction) + lower[across.high] * across.fraction;
      logit = fmaf(row[6 + k], above * (1 - down.fraction) + below * down.fraction, logit);
    }
  }
  out[(long long)blockIdx.y * height * width + position] = logit > 0;
}
