// Resize, pad or crop, order the channels, normalise and lay out a batch of images of mixed size; and the inverse
// for boxes. The map from the canvas to the source is affine along each axis, with pixel centres at halves.
#include "common.cuh"

enum Sampling { NEAREST, BILINEAR, CUBIC };

// One direction of one image.
struct Axis {
  int source;   // Its length in the source,
  int resized;  // and after resizing.
  int offset;   // Where the resized image starts in the canvas: positive for padding, negative for a crop.
};

struct Placement {
  Axis y, x;
};

struct Image {
  const unsigned char* pixels;  // BGR rows with no gaps.
  Placement placement;
};

struct Settings {
  int sampling, antialias, pad_value, rgb, nhwc;
  float divisor, mean[3], std[3];
};

struct Colour {
  float level[3];
};

// The source pixels that one resized pixel is made of, along one axis.
struct Taps {
  int first, last;
  float fraction;  // How far past `first` the centre lies.
  float sharpness;  // Filter units for each source pixel: under 1 where antialiasing widens the filter.
};

__device__ inline float to_level(float value) { return fminf(fmaxf(floorf(value + 0.5f), 0.0f), 255.0f); }

__device__ inline const unsigned char* pixel(const Image& image, int y, int x) {
  const Placement& p = image.placement;
  y = min(max(y, 0), p.y.source - 1);
  x = min(max(x, 0), p.x.source - 1);
  return image.pixels + ((long long)y * p.x.source + x) * 3;
}

// Where a centre falls exactly between two pixels, the order of each library's arithmetic decides. So we follow it.
__device__ int nearest(int position, Axis axis, bool pillow) {
  if (!pillow) return (int)(position * (1.0 / ((double)axis.resized / axis.source)));
  const double step = (double)axis.source / axis.resized;
  if ((2LL * position + 1) * axis.source % (2 * axis.resized) != 0) return (int)((position + 0.5) * step);
  double centre = 0.5 * step;
  for (int i = 0; i < position; ++i) centre += step;
  return (int)centre;
}

__device__ Taps taps(int position, Axis axis, const Settings& settings) {
  const double step = (double)axis.source / axis.resized;
  double centre = (position + 0.5) * step - 0.5;
  if (!settings.antialias && settings.sampling == BILINEAR) centre = (float)centre;  // As OpenCV holds it.
  const double stretch = settings.antialias && step > 1 ? step : 1;
  const int reach = (int)ceil((settings.sampling == CUBIC ? 2 : 1) * stretch);
  int first = (int)floor(centre) + 1 - reach, last = (int)floor(centre) + reach;
  if (settings.antialias) {  // Pillow leaves out what lies past the edge, where OpenCV repeats the edge pixel.
    first = max(first, 0);
    last = min(last, axis.source - 1);
  }
  return {first, last, (float)(centre - first), (float)(1 / stretch)};
}

__device__ inline float weight(const Taps& taps, int index, const Settings& settings) {
  const float x = fabsf(index - taps.first - taps.fraction) * taps.sharpness;
  if (settings.sampling == BILINEAR) return fmaxf(1 - x, 0.0f);
  const float a = settings.antialias ? -0.5f : -0.75f;  // Keys' cubic, as Pillow and OpenCV each set it.
  return x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : x < 2 ? a * (((x - 5) * x + 8) * x - 4) : 0.0f;
}

// Any separable filter: along each row, then down the column.
__device__ Colour filter(const Image& image, Taps rows, Taps columns, const Settings& settings) {
  Colour sum = {};
  float total = 0;
  for (int y = rows.first; y <= rows.last; ++y) {
    Colour row = {};
    float row_total = 0;
    for (int x = columns.first; x <= columns.last; ++x) {
      const float w = weight(columns, x, settings);
      const unsigned char* source = pixel(image, y, x);
      for (int c = 0; c < 3; ++c) row.level[c] += w * source[c];
      row_total += w;
    }
    const float w = weight(rows, y, settings);
    for (int c = 0; c < 3; ++c) {
      const float level = row.level[c] / row_total;
      sum.level[c] += w * (settings.antialias ? to_level(level) : level);  // Pillow stores bytes between its passes.
    }
    total += w;
  }
  for (int c = 0; c < 3; ++c) sum.level[c] = to_level(sum.level[c] / total);
  return sum;
}

// OpenCV's bilinear resize, in its fixed point with weights of 11 bits: most detectors are trained on these bytes.
__device__ Colour bilinear(const Image& image, Taps rows, Taps columns) {
  const int right = (int)rintf(columns.fraction * 2048), lower = (int)rintf(rows.fraction * 2048);
  const unsigned char *a = pixel(image, rows.first, columns.first), *b = pixel(image, rows.first, columns.last);
  const unsigned char *d = pixel(image, rows.last, columns.first), *e = pixel(image, rows.last, columns.last);
  Colour colour;
  for (int c = 0; c < 3; ++c) {
    const int top = (a[c] * (2048 - right) + b[c] * right) >> 4, bottom = (d[c] * (2048 - right) + e[c] * right) >> 4;
    colour.level[c] = (((2048 - lower) * top >> 16) + (lower * bottom >> 16) + 2) >> 2;
  }
  return colour;
}

// The BGR levels of the canvas at (y, x).
__device__ Colour sample(const Image& image, int y, int x, const Settings& settings) {
  const Placement& p = image.placement;
  y -= p.y.offset;
  x -= p.x.offset;
  if (y < 0 || y >= p.y.resized || x < 0 || x >= p.x.resized) {
    const float pad = settings.pad_value;
    return {{pad, pad, pad}};
  }
  if (p.y.source != p.y.resized || p.x.source != p.x.resized) {
    if (settings.sampling != NEAREST) {
      const Taps rows = taps(y, p.y, settings), columns = taps(x, p.x, settings);
      const bool fixed_point = settings.sampling == BILINEAR && !settings.antialias;
      return fixed_point ? bilinear(image, rows, columns) : filter(image, rows, columns, settings);
    }
    y = nearest(y, p.y, settings.antialias);
    x = nearest(x, p.x, settings.antialias);
  }
  const unsigned char* source = pixel(image, y, x);
  return {{(float)source[0], (float)source[1], (float)source[2]}};
}

// One thread for each pixel of the canvas; blockIdx.y is the image.
extern "C" __global__ void letterbox(const Image* images, Settings settings, float* out, int height, int width) {
  const int area = height * width, position = blockIdx.x * blockDim.x + threadIdx.x;
  if (position >= area) return;
  const Image image = images[blockIdx.y];
  const Colour colour = sample(image, position / width, position % width, settings);
  out += 3LL * area * blockIdx.y;
  for (int c = 0; c < 3; ++c) {
    const float level = settings.rgb ? colour.level[2 - c] : colour.level[c];
    const int index = settings.nhwc ? position * 3 + c : c * area + position;
    out[index] = (level / settings.divisor - settings.mean[c]) / settings.std[c];
  }
}

// Rows of `columns` values become rows of `width`, with corners and key points in source pixels, clipped to the image.
// An oriented box is not clipped. `point_values` is 0 without key points. One thread for each value; blockIdx.y is the
// image.
extern "C" __global__ void restore(const float* rows, const int* counts, int capacity, int columns,
                                   const Placement* placements, float* out, int width, int point_values, int oriented) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x, column = index % width;
  if (index / width >= counts[blockIdx.y]) return;
  const long long row = (long long)blockIdx.y * capacity + index / width;
  float value = rows[row * columns + column];
  const int kind = column < 4 ? column % 2 : column >= 6 && point_values ? (column - 6) % point_values : 2;
  if (kind < 2) {
    const Axis axis = kind ? placements[blockIdx.y].y : placements[blockIdx.y].x;
    const float gain = (double)axis.resized / axis.source;
    value = (value - axis.offset) / gain;
    if (!oriented) value = minimum(maximum(value, 0), axis.source);
  }
  out[row * width + column] = value;
}
