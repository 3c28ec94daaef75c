// letterbox.cu with three common faults. It looks right in a picture, and Parity reports all three.
#include <stdint.h>

extern "C" __global__ void preprocess(const uint8_t* image, int height, int width, float* out, int out_height,
                                      int out_width) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  // Fault 1: nothing stops a thread outside the output.

  const double gain = fmin((double)out_height / height, (double)out_width / width);
  const int rows = max(1, (int)rint(height * gain)), columns = max(1, (int)rint(width * gain));
  const int row = y - (out_height - rows) / 2, column = x - (out_width - columns) / 2;

  // Fault 2: the padding is never written.
  if (row < 0 || column < 0 || (row >= rows && rows < out_height) || (column >= columns && columns < out_width)) return;

  // Fault 3: the half-pixel offset is lost.
  const float v = (float)row * height / rows, u = (float)column * width / columns;
  const int top = min((int)v, height - 1), left = min((int)u, width - 1);
  const int bottom = min(top + 1, height - 1), right = min(left + 1, width - 1);
  for (int c = 0; c < 3; ++c) {
    const uint8_t *upper = image + top * width * 3 + c, *lower = image + bottom * width * 3 + c;
    const float above = upper[left * 3] + (u - left) * (upper[right * 3] - upper[left * 3]);
    const float below = lower[left * 3] + (u - left) * (lower[right * 3] - lower[left * 3]);
    out[((2 - c) * out_height + y) * out_width + x] = (above + (v - top) * (below - above)) / 255;
  }
}
