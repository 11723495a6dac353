#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include <goldshard/core/dtype.hpp>
#include <goldshard/core/shape.hpp>

#include "io/file.hpp"

// A safetensors file is a little-endian u64 N, then N bytes of JSON, then the tensors' bytes, end
// to end.
namespace goldshard {

inline constexpr std::int64_t max_header_bytes = 100'000'000;  // The format's own limit.

using Metadata = std::map<std::string, std::string>;

/// An element type of the format.
struct StoredType {
  std::string_view name;
  int bits;
  std::optional<DType> dtype;
};

[[nodiscard]] StoredType stored_type(DType dtype);

struct StoredTensor {
  StoredType type;
  Shape shape;
  Range bytes;  // Counted from the start of the data.
};

struct SafetensorsHeader {
  std::map<std::string, StoredTensor> tensors;
  Metadata metadata;
  std::int64_t data_start = 0;
};

/// Whether the file begins with a header's length, which no text does.
[[nodiscard]] bool starts_like_safetensors(const InputFile& file);

/// Throws InputError unless the tensors exactly fill the rest of the file.
[[nodiscard]] SafetensorsHeader read_header(const InputFile& file);

/// Everything before the data, padded with spaces so that the data is aligned.
[[nodiscard]] std::string encode_header(const SafetensorsHeader& header);

}  // namespace goldshard
