// A correct centred letterbox: bilinear, padded with 114, RGB, divided by 255. One thread for each output pixel.
#include <stdint.h>

extern "C" __global__ void preprocess(const uint8_t* image, int height, int width, float* out, int out_height,
                                      int out_width) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= out_width || y >= out_height) return;

  const double gain = fmin((double)out_height / height, (double)out_width / width);
  const int rows = max(1, (int)rint(height * gain)), columns = max(1, (int)rint(width * gain));
  const int row = y - (out_height - rows) / 2, column = x - (out_width - columns) / 2;
  float bgr[3] = {114, 114, 114};

  if (row >= 0 && row < rows && column >= 0 && column < columns) {
    // Pixel centres lie at halves, in the source as in the output.
    const float v = fmaxf((row + 0.5f) * height / rows - 0.5f, 0);
    const float u = fmaxf((column + 0.5f) * width / columns - 0.5f, 0);
    const int top = (int)v, left = (int)u, bottom = min(top + 1, height - 1), right = min(left + 1, width - 1);
    for (int c = 0; c < 3; ++c) {
      const uint8_t *upper = image + top * width * 3 + c, *lower = image + bottom * width * 3 + c;
      const float above = upper[left * 3] + (u - left) * (upper[right * 3] - upper[left * 3]);
      const float below = lower[left * 3] + (u - left) * (lower[right * 3] - lower[left * 3]);
      bgr[c] = above + (v - top) * (below - above);
    }
  }
  for (int c = 0; c < 3; ++c) out[(c * out_height + y) * out_width + x] = bgr[2 - c] / 255;
}
