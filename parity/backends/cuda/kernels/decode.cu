// From a detector's outputs to rows of x1, y1, x2, y2, score, class and extras, in anchor order.
//
// Two passes keep that order without atomics: `count_rows` finds how many rows each anchor gives, and `write_rows`
// puts them after those of the anchors before it. One thread for each anchor; blockIdx.y is the image.
#include "common.cuh"

constexpr int THREADS = 128;
constexpr int MOST_LEVELS = 24;

// How an anchor's first values give its box.
enum Formula {
  CENTRE_SIZE,  // Already in pixels.
  YOLOV3,       // Logits of the offset in the cell; logarithms of the size over the anchor's.
  YOLOV5,       // Logits, stretched to twice the cell and four times the anchor.
  DISTRIBUTION, // For each side, logits over `bins` distances from the cell's centre.
  CORNERS,      // x1, y1, x2, y2.
  YOLOX         // The offset from the cell's corner; logarithms of the size in cells.
};

// How an anchor's values give its scores.
enum Scoring {
  PROBABILITIES,
  SIGMOID,
  SOFTMAX,  // Over the classes and one more, which stands for no object.
  LABELLED  // One score, and then the class that has it.
};

// A run of anchors that lie at equal steps in one output. Steps count floats.
struct Level {
  const float* values;
  long long image_step;
  int anchors, anchor_step, value_step;
  int grid_width;
  float stride, anchor_width, anchor_height;
  int unused;
};

// An anchor's values are its box, its objectness if any, its class scores, then its extras.
struct Head {
  int formula, bins, objectness, scoring, classes, extras;
  int anchors, level_count;
  float scale_x, scale_y;  // Of the boxes.
  const float* scores;     // If not null, they lie apart from the boxes: [images, anchors, classes].
  Level levels[MOST_LEVELS];
};

struct Anchor {
  const Head& head;
  const Level* level;
  const float* values;
  const float* scores;
  long long score_step;
  int cell, first_score;
  float objectness, peak = 0, total = 0;

  __device__ Anchor(const Head& head, int index) : head(head), level(head.levels), cell(index) {
    for (; cell >= level->anchors; ++level) cell -= level->anchors;
    values = level->values + blockIdx.y * level->image_step + (long long)cell * level->anchor_step;
    first_score = 4 * head.bins + head.objectness;
    objectness = head.objectness ? probability(value(first_score - 1)) : 1.0f;
    const int width = head.classes + (head.scoring == SOFTMAX);
    score_step = head.scores ? 1 : level->value_step;
    scores = head.scores ? head.scores + ((long long)blockIdx.y * head.anchors + index) * width
                         : values + first_score * score_step;
    if (head.scoring == SOFTMAX) {
      peak = scores[0];
      for (int label = 1; label < width; ++label) peak = maximum(peak, scores[label * score_step]);
      for (int label = 0; label < width; ++label) total += expf(scores[label * score_step] - peak);
    }
  }

  __device__ float value(int index) const { return values[(long long)index * level->value_step]; }
  __device__ float probability(float x) const { return head.scoring == SIGMOID ? sigmoid(x) : x; }

  __device__ float score(int label) const {
    if (head.scoring == LABELLED) return fabsf(scores[score_step] - label) < 0.5f ? scores[0] : scores[0] * 0;
    const float x = scores[label * score_step];
    return head.scoring == SOFTMAX ? expf(x - peak) / total : probability(x) * objectness;
  }

  // The first of the best classes. A NaN among the scores makes the best score NaN, which passes no threshold.
  __device__ int best_class(float& best) const {
    int label = 0;
    best = score(0);
#pragma unroll 8
    for (int other = 1; other < head.classes; ++other) {
      const float candidate = score(other);
      if (candidate > best) label = other;
      best = maximum(best, candidate);
    }
    return label;
  }

  // The mean of a side's softmax over the distances 0 to bins - 1.
  __device__ float distance(int side) const {
    float peak = value(side * head.bins), total = 0, weighted = 0;
    for (int bin = 1; bin < head.bins; ++bin) peak = maximum(peak, value(side * head.bins + bin));
    for (int bin = 0; bin < head.bins; ++bin) {
      const float share = expf(value(side * head.bins + bin) - peak);
      total += share;
      weighted += share * bin;
    }
    return weighted / total;
  }

  // The box's low and high edge along x (axis 0) or y (axis 1).
  __device__ void edges(int axis, float& low, float& high) const {
    const float position = axis ? cell / level->grid_width : cell % level->grid_width;
    const float prior = axis ? level->anchor_height : level->anchor_width;
    if (head.formula == DISTRIBUTION) {
      low = (position + 0.5f - distance(axis)) * level->stride;
      high = (position + 0.5f + distance(axis + 2)) * level->stride;
      return;
    }
    const float scale = axis ? head.scale_y : head.scale_x;
    if (head.formula == CORNERS) {
      low = value(axis) * scale;
      high = value(axis + 2) * scale;
      return;
    }
    float centre = value(axis), size = value(axis + 2);
    if (head.formula == YOLOV3) {
      centre = (sigmoid(centre) + position) * level->stride;
      size = expf(size) * prior;
    } else if (head.formula == YOLOV5) {
      centre = (sigmoid(centre) * 2 - 0.5f + position) * level->stride;
      size = sigmoid(size) * 2;
      size = size * size * prior;
    } else if (head.formula == YOLOX) {
      centre = (centre + position) * level->stride;
      size = expf(size) * level->stride;
    }
    low = (centre - size / 2) * scale;
    high = (centre + size / 2) * scale;
  }

  __device__ void write(float* row, float score, int label) const {
    edges(0, row[0], row[2]);
    edges(1, row[1], row[3]);
    row[4] = score;
    row[5] = label;
    const int first_extra = first_score + (head.scoring == LABELLED ? 2 : head.classes);
    for (int extra = 0; extra < head.extras; ++extra) row[6 + extra] = value(first_extra + extra);
  }
};

// `tallies` holds, for each image, the number of rows of each block and then of each anchor.
__device__ inline int* image_tallies(int* tallies) {
  return tallies + (long long)blockIdx.y * gridDim.x * (THREADS + 1);
}

extern "C" __global__ void __launch_bounds__(THREADS)
count_rows(const __grid_constant__ Head head, float threshold, int multi_label, int* tallies) {
  const int index = blockIdx.x * THREADS + threadIdx.x;
  int rows = 0;
  if (index < head.anchors) {
    const Anchor anchor(head, index);
    if (multi_label) {
#pragma unroll 8
      for (int label = 0; label < head.classes; ++label) rows += anchor.score(label) > threshold;
    } else {
      float best;
      anchor.best_class(best);
      rows = best > threshold;
    }
  }
  const int total = block_scan(rows).total;
  tallies = image_tallies(tallies);
  tallies[gridDim.x + index] = rows;
  if (threadIdx.x == 0) tallies[blockIdx.x] = total;
}

// `capacity` must be at least the number of rows of every image.
extern "C" __global__ void __launch_bounds__(THREADS)
write_rows(const __grid_constant__ Head head, float threshold, int multi_label, int* tallies, float* out, int capacity,
           int* counts) {
  const int index = blockIdx.x * THREADS + threadIdx.x, columns = 6 + head.extras;
  tallies = image_tallies(tallies);
  int earlier = 0;
  for (int block = threadIdx.x; block < blockIdx.x; block += THREADS) earlier += tallies[block];
  earlier = block_scan(earlier).total;
  const int rows = tallies[gridDim.x + index];
  const Scan scan = block_scan(rows);
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) counts[blockIdx.y] = earlier + scan.total;
  if (!rows) return;

  const Anchor anchor(head, index);
  float* row = out + ((long long)blockIdx.y * capacity + earlier + scan.before) * columns;
  if (!multi_label) {
    float best;
    const int label = anchor.best_class(best);
    anchor.write(row, best, label);
    return;
  }
  for (int label = 0; label < head.classes; ++label) {
    const float score = anchor.score(label);
    if (score > threshold) anchor.write(row, score, label), row += columns;
  }
}
