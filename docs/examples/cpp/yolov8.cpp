// YOLOv8's stages around the network in plain C++, each dumped for Parity.
//
//   g++ -std=c++17 -O2 -I parity/include docs/examples/cpp/yolov8.cpp -o yolov8
//   ./yolov8 bus.ppm bus.head.bin 640 out
//
// To need no libraries, it reads a binary PPM image, and takes the network's output for that image from a file of
// float32 values, [1, 4 + classes, anchors]. Your program runs its engine there.
#include <algorithm>
#include <cmath>
#include <fstream>
#include <iostream>
#include <vector>

#include "parity_dump.hpp"

struct Image {
  int width = 0, height = 0;
  std::vector<unsigned char> rgb;
};

struct Placement {
  int width, height, left, top;
};

struct Box {
  float x1, y1, x2, y2, score, label;
};

Image read_ppm(const char* path) {
  std::ifstream file(path, std::ios::binary);
  std::string magic;
  int white = 0;
  Image image;
  file >> magic >> image.width >> image.height >> white;
  file.get();
  if (magic != "P6" || white != 255 || image.width < 1 || image.height < 1)
    throw std::runtime_error(std::string(path) + " is no 8-bit binary PPM without comments");
  image.rgb.resize(std::size_t{3} * image.width * image.height);
  if (!file.read(reinterpret_cast<char*>(image.rgb.data()), image.rgb.size()))
    throw std::runtime_error(std::string(path) + " is truncated");
  return image;
}

std::vector<float> read_floats(const char* path) {
  std::vector<float> values(std::filesystem::file_size(path) / sizeof(float));
  std::ifstream(path, std::ios::binary).read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(float));
  return values;
}

Placement place(const Image& image, int size) {
  const double gain = std::min(double(size) / image.width, double(size) / image.height);
  // lrint rounds a half to even, as Python does.
  const int width = std::max(1L, std::lrint(image.width * gain)), height = std::max(1L, std::lrint(image.height * gain));
  return {width, height, (size - width) / 2, (size - height) / 2};
}

std::vector<float> letterbox(const Image& image, const Placement& at, int size) {
  std::vector<float> planes(std::size_t{3} * size * size, 114 / 255.f);
  for (int y = 0; y < at.height; ++y) {
    for (int x = 0; x < at.width; ++x) {
      // Pixel centres lie at halves.
      const double u = std::clamp((x + 0.5) * image.width / at.width - 0.5, 0.0, image.width - 1.0);
      const double v = std::clamp((y + 0.5) * image.height / at.height - 0.5, 0.0, image.height - 1.0);
      const int x0 = int(u), y0 = int(v), x1 = std::min(x0 + 1, image.width - 1), y1 = std::min(y0 + 1, image.height - 1);
      for (int c = 0; c < 3; ++c) {
        const auto row = [&](std::size_t r) {
          const unsigned char* pixels = &image.rgb[r * image.width * 3 + c];
          return pixels[x0 * 3] + (pixels[x1 * 3] - pixels[x0 * 3]) * (u - x0);
        };
        planes[(c * size + at.top + y) * size + at.left + x] = float(row(y0) + (row(y1) - row(y0)) * (v - y0)) / 255;
      }
    }
  }
  return planes;
}

std::vector<Box> decode(const std::vector<float>& head, int anchors) {
  std::vector<Box> boxes;
  const int classes = int(head.size()) / anchors - 4;
  for (int a = 0; a < anchors; ++a) {
    const auto value = [&](int channel) { return head[channel * anchors + a]; };
    int best = 0;
    for (int c = 1; c < classes; ++c)
      if (value(4 + c) > value(4 + best)) best = c;
    const float x = value(0), y = value(1), w = value(2) / 2, h = value(3) / 2;
    if (value(4 + best) > 0.25f) boxes.push_back({x - w, y - h, x + w, y + h, value(4 + best), float(best)});
  }
  return boxes;
}

float iou(const Box& a, const Box& b) {
  const float w = std::max(0.f, std::min(a.x2, b.x2) - std::max(a.x1, b.x1));
  const float h = std::max(0.f, std::min(a.y2, b.y2) - std::max(a.y1, b.y1));
  return w * h / ((a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1) - w * h);
}

std::vector<Box> nms(std::vector<Box> boxes) {
  std::stable_sort(boxes.begin(), boxes.end(), [](const Box& a, const Box& b) { return a.score > b.score; });
  std::vector<Box> kept;
  for (const Box& box : boxes) {
    const auto suppresses = [&](const Box& other) { return other.label == box.label && iou(other, box) > 0.7f; };
    if (kept.size() < 300 && std::none_of(kept.begin(), kept.end(), suppresses)) kept.push_back(box);
  }
  return kept;
}

std::vector<Box> restore(std::vector<Box> boxes, const Image& image, const Placement& at) {
  for (Box& box : boxes) {
    for (float* x : {&box.x1, &box.x2}) *x = std::clamp((*x - at.left) / at.width, 0.f, 1.f) * image.width;
    for (float* y : {&box.y1, &box.y2}) *y = std::clamp((*y - at.top) / at.height, 0.f, 1.f) * image.height;
  }
  return boxes;
}

int main(int argc, char** argv) try {
  if (argc != 5) throw std::runtime_error("usage: yolov8 IMAGE.ppm HEAD.bin SIZE OUT");
  const int size = std::stoi(argv[3]), anchors = (size / 32) * (size / 32) * (16 + 4 + 1);
  if (size < 32 || size % 32) throw std::runtime_error("SIZE must be a multiple of 32");
  const parity::Dump dump(argv[4], argv[1]);
  const auto save = [&](const char* stage, const std::vector<Box>& boxes) {
    dump.save(stage, reinterpret_cast<const float*>(boxes.data()), {boxes.size(), 6});
    return boxes;
  };

  const Image image = read_ppm(argv[1]);
  const Placement at = place(image, size);
  dump.save("preprocess", letterbox(image, at, size).data(), {1, 3, size, size});

  const std::vector<float> head = read_floats(argv[2]);
  if (head.size() % anchors || head.size() / anchors < 5) throw std::runtime_error("HEAD does not fit SIZE");
  dump.save("engine", head.data(), {1, head.size() / anchors, anchors});

  const std::vector<Box> candidates = save("decode", decode(head, anchors));
  const std::vector<Box> kept = save("nms", nms(candidates));
  std::cout << save("restore", restore(kept, image, at)).size() << " detections\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
