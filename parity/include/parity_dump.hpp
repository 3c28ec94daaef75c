// Writes tensors in Parity's dump layout: DIR/<image stem>/<stage>.npy. One file, C++17, no dependencies.
// SPDX-License-Identifier: Apache-2.0
//
//   parity::Dump dump("out", "images/bus.jpg");
//   dump.save("preprocess", input, {1, 3, 640, 640});
//   dump.save_device("engine", device_output, {1, 84, 8400}, stream);
//   dump.save("nms", rows.data(), {rows.size() / 6, 6});
//
// `save_device` exists under nvcc, or if <cuda_runtime_api.h> was included first. Failures throw std::runtime_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <initializer_list>
#include <limits>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "parity_dump.hpp writes little-endian files"
#endif

struct __half;
struct __nv_bfloat16;

namespace parity {

// For 16-bit floats that a program holds as uint16_t or void*: `static_cast<const parity::Half*>(buffer)`.
struct Half { std::uint16_t bits; };
struct BFloat16 { std::uint16_t bits; };

// From braces with any mix of integer types, a vector, or TensorRT's Dims.
struct Shape {
  struct Length {
    template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
    Length(Integer length) : value(static_cast<std::int64_t>(length)) {}
    std::int64_t value;
  };

  Shape(std::initializer_list<Length> given) {
    for (Length length : given) lengths.push_back(length.value);
  }
  template <class Integer>
  Shape(const std::vector<Integer>& given) : lengths(given.begin(), given.end()) {}
  template <class Dims, class = decltype(Dims::nbDims)>
  Shape(const Dims& dims) {
    if (dims.nbDims < 0) throw std::runtime_error("parity: the dimensions are invalid");
    lengths.assign(dims.d, dims.d + dims.nbDims);
  }

  std::size_t count() const {
    std::int64_t count = 1;
    for (std::int64_t length : lengths) {
      if (length < 0) throw std::runtime_error("parity: a dimension is negative; pass the shape at run time");
      if (length && count > (std::int64_t{1} << 40) / length) throw std::runtime_error("parity: the shape is too large");
      count *= length;
    }
    return static_cast<std::size_t>(count);
  }

  std::vector<std::int64_t> lengths;
};

namespace detail {

template <class T>
constexpr bool is_half = std::is_same_v<T, Half> || std::is_same_v<T, __half>
#if defined(__FLT16_MAX__) && !defined(__CUDACC__) && (defined(__clang__) || __GNUC__ >= 13 || defined(__x86_64__))
                         || std::is_same_v<T, _Float16>
#endif
    ;

template <class T>
constexpr bool is_bfloat16 = std::is_same_v<T, BFloat16> || std::is_same_v<T, __nv_bfloat16>;

template <class T>
std::string descriptor() {
  static_assert(is_half<T> || (std::is_arithmetic_v<T> && sizeof(T) <= 8),
                "cast the pointer to its element type: float, __half, parity::Half, int32_t, ...");
  const char kind = is_half<T> || std::is_floating_point_v<T> ? 'f'
                    : std::is_same_v<T, bool>                 ? 'b'
                    : std::is_signed_v<T>                     ? 'i'
                                                              : 'u';
  return std::string{sizeof(T) == 1 ? '|' : '<', kind} + std::to_string(sizeof(T));
}

inline std::string header(const std::string& descriptor, const Shape& shape) {
  std::string text = "{'descr': '" + descriptor + "', 'fortran_order': False, 'shape': (";
  for (std::int64_t length : shape.lengths) text += std::to_string(length) + ", ";
  text += "), }";
  text.append(63 - (text.size() + 10) % 64, ' ');
  text += '\n';
  return std::string("\x93NUMPY\x01\x00", 8) + static_cast<char>(text.size() & 255) +
         static_cast<char>(text.size() >> 8) + text;
}

}  // namespace detail

// Writes one .npy file from host memory in C order. The file appears only once it is whole.
template <class T>
void save_npy(const std::filesystem::path& path, const T* data, const Shape& shape) {
  const std::size_t count = shape.count();
  if (count && !data) throw std::runtime_error("parity: the pointer for " + path.string() + " is null");
  if constexpr (detail::is_bfloat16<T>) {
    // The format has no BF16, which is the upper half of a float.
    std::vector<float> wide(count);
    auto* to = reinterpret_cast<unsigned char*>(wide.data());
    const auto* from = reinterpret_cast<const unsigned char*>(data);
    for (std::size_t i = 0; i < 2 * count; ++i) to[i / 2 * 4 + 2 + i % 2] = from[i];
    save_npy(path, wide.data(), shape);
  } else {
    const auto scratch = path.parent_path() / std::filesystem::path(".").concat(path.filename().native());
    std::ofstream file(scratch, std::ios::binary);
    file << detail::header(detail::descriptor<T>(), shape);
    file.write(reinterpret_cast<const char*>(data), static_cast<std::streamsize>(count * sizeof(T)));
    file.close();
    if (!file) throw std::runtime_error("parity: cannot write " + path.string());
    std::filesystem::rename(scratch, path);
  }
}

// The dumps of one image.
class Dump {
 public:
  // `image` is the image's file name or path, with its extension.
  Dump(const std::filesystem::path& directory, const std::filesystem::path& image) : folder_(directory / image.stem()) {
    std::filesystem::create_directories(folder_);
  }

  // `stage` is preprocess, engine, decode, nms, restore or masks; `engine.output1` for one of several outputs.
  template <class T>
  void save(std::string stage, const T* data, const Shape& shape) const {
    for (char& c : stage) {
      const bool letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9');
      if (!letter && c != '.' && c != ',' && c != '-') c = '_';
    }
    save_npy(folder_ / (stage + ".npy"), data, shape);
  }

#ifdef CUDART_VERSION
  // Copies after the work already queued on `stream`, and waits for it. Host and managed pointers work too.
  template <class T>
  void save_device(const std::string& stage, const T* data, const Shape& shape, cudaStream_t stream = nullptr) const {
    std::vector<unsigned char> host(shape.count() * sizeof(T));
    cudaError_t status = cudaSuccess;
    if (!host.empty()) status = cudaMemcpyAsync(host.data(), data, host.size(), cudaMemcpyDefault, stream);
    if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
    if (status != cudaSuccess) throw std::runtime_error("parity: copying " + stage + ": " + cudaGetErrorString(status));
    save(stage, reinterpret_cast<const T*>(host.data()), shape);
  }
#endif

 private:
  std::filesystem::path folder_;
};

}  // namespace parity
