"""The letterbox's inverse, in PyCUDA. Parity makes the context, so there is no `pycuda.autoinit`."""

from pycuda.compiler import SourceModule

MODULE = SourceModule("""
__global__ void restore(const float* rows, int count, int height, int width, int input_height, int input_width,
                        float* out) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= count) return;
  const double gain = fmin((double)input_height / height, (double)input_width / width);
  for (int column = 0; column < 6; ++column) {
    float value = rows[row * 6 + column];
    if (column < 4) {
      const int source = column % 2 ? height : width, canvas = column % 2 ? input_height : input_width;
      const int resized = max(1, (int)rint(source * gain));
      value = fminf(fmaxf((value - (canvas - resized) / 2) * source / resized, 0), source);
    }
    out[row * 6 + column] = value;
  }
}
""")

restore = MODULE.get_function("restore")
