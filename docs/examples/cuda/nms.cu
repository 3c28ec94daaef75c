// Greedy NMS for each class, over rows that come best first. One block does it all, since it needs barriers.
__device__ float iou(const float* a, const float* b) {
  const float width = fminf(a[2], b[2]) - fmaxf(a[0], b[0]), height = fminf(a[3], b[3]) - fmaxf(a[1], b[1]);
  const float overlap = fmaxf(width, 0) * fmaxf(height, 0);
  return overlap / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - overlap);
}

extern "C" __global__ void nms(const float* rows, int count, int columns, float threshold, int* keep) {
  if (blockIdx.x > 0) return;
  for (int i = threadIdx.x; i < count; i += blockDim.x) keep[i] = 1;
  for (int best = 0; best < count; ++best) {
    __syncthreads();  // Without it, threads disagree on whether `best` has been suppressed.
    if (!keep[best]) continue;
    for (int i = best + 1 + threadIdx.x; i < count; i += blockDim.x) {
      const float *a = rows + best * columns, *b = rows + i * columns;
      if (a[5] == b[5] && iou(a, b) > threshold) keep[i] = 0;
    }
  }
}
