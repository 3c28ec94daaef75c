// YOLOv8's [1, 4 + classes, anchors] output to rows, for the best class of each anchor. Rows may come in any order.
extern "C" __global__ void decode(const float* output0, int anchors, int classes, float threshold, float* rows,
                                  int* count) {
  const int anchor = blockIdx.x * blockDim.x + threadIdx.x;
  if (anchor >= anchors) return;
  const float* values = output0 + anchor;
  int best = 0;
  for (int label = 1; label < classes; ++label) {
    if (values[(4 + label) * anchors] > values[(4 + best) * anchors]) best = label;
  }
  const float score = values[(4 + best) * anchors];
  if (!(score > threshold)) return;

  float* row = rows + 6 * atomicAdd(count, 1);
  for (int axis = 0; axis < 2; ++axis) {
    const float centre = values[axis * anchors], size = values[(axis + 2) * anchors];
    row[axis] = centre - size / 2;
    row[axis + 2] = centre + size / 2;
  }
  row[4] = score;
  row[5] = best;
}
