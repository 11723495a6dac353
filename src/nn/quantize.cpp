#include <goldshard/nn/quantize.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <utility>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

constexpr int word_bits = 32;
constexpr std::int64_t largest_group = 128;

void check_format(std::string_view who, const Quantization& format) {
  if (format.bits < 2 || format.bits > 8 || format.bits == 7) {
    refuse(who, ": cannot use codes of ", format.bits, " bits; choose 2, 3, 4, 5, 6 or 8");
  }
  if (format.group_size != 32 && format.group_size != 64 && format.group_size != largest_group) {
    refuse(who, ": cannot use groups of ", format.group_size, "; choose 32, 64 or 128");
  }
}

void check_float_matrix(std::string_view who, std::string_view what, const Tensor& x) {
  if (!is_working_float(x.dtype()) || x.ndim() < 2) {
    refuse(who, ": ", what, " must be f32, f16 or bf16 with two or more axes, not ", describe(x));
  }
}

// A group is a multiple of 32 codes, so it always starts on a word.
std::int64_t words_in_group(const Quantization& format) {
  return format.group_size * format.bits / word_bits;
}

void pack(std::span<const std::uint8_t> codes, int bits, std::uint32_t* words) {
  std::uint64_t pending = 0;
  int count = 0;
  for (const std::uint64_t code : codes) {
    pending |= code << count;
    count += bits;
    if (count >= word_bits) {
      *words++ = static_cast<std::uint32_t>(pending);
      pending >>= word_bits;
      count -= word_bits;
    }
  }
}

struct Grid {
  float scale;
  float bias;
};

// Code 0 is the extreme of larger magnitude, and the scale is adjusted so that 0 has a code too.
Grid fit_grid(std::span<const float> group, float last_code) {
  const auto [low, high] = std::minmax_element(group.begin(), group.end());
  const float step = std::max((*high - *low) / last_code, 1e-7F);
  const bool from_below = std::abs(*low) > std::abs(*high);
  const float edge = from_below ? *low : *high;
  const float scale = from_below ? step : -step;
  const float steps_to_zero = std::nearbyint(edge / scale);
  return steps_to_zero == 0 ? Grid{scale, 0} : Grid{edge / steps_to_zero, edge};
}

Grid encode_group(std::span<const float> group, int bits, std::uint32_t* words) {
  const auto last_code = static_cast<float>((1 << bits) - 1);
  const Grid grid = fit_grid(group, last_code);
  std::array<std::uint8_t, largest_group> codes{};
  for (std::size_t i = 0; i < group.size(); ++i) {
    const float code = std::nearbyint((group[i] - grid.bias) / grid.scale);
    codes[i] = code > 0 ? static_cast<std::uint8_t>(std::min(code, last_code)) : 0;
  }
  pack({codes.data(), group.size()}, bits, words);
  return grid;
}

// The part of `x`, which has `columns` columns for each group, that belongs to `part`.
Tensor slice_groups(const Tensor& x, std::int64_t columns, const Slice& part, std::int64_t size) {
  Slice wanted(x.shape());
  for (int axis = 0; axis + 1 < x.ndim(); ++axis) wanted = wanted.with(axis, part.ranges(axis));
  std::vector<Range> ranges;
  for (const Range range : part.ranges(-1)) {
    if (range.size() > 0 && (range.begin % size != 0 || range.end % size != 0)) {
      refuse("slice: columns ", range, " cut a quantization group of ", size);
    }
    ranges.push_back({range.begin / size * columns, range.end / size * columns});
  }
  return clone(slice(x, wanted.with(-1, ranges)));
}

}  // namespace

QuantizedTensor::QuantizedTensor(Tensor codes, Tensor scales, Tensor biases,
                                 const Quantization& format)
    : codes_(std::move(codes)),
      scales_(std::move(scales)),
      biases_(std::move(biases)),
      format_(format) {
  check_format("QuantizedTensor", format);
  check_float_matrix("QuantizedTensor", "the scales", scales_);
  if (biases_.dtype() != scales_.dtype() || biases_.shape() != scales_.shape()) {
    refuse("QuantizedTensor: the scales are ", describe(scales_), ", but the biases ",
           describe(biases_));
  }
  const Shape packed = with_size(scales_.shape(), -1, scales_.size(-1) * words_in_group(format));
  if (codes_.dtype() != DType::u32 || codes_.shape() != packed) {
    refuse("QuantizedTensor: scales ", describe(scales_), " for groups of ", format.group_size,
           " at ", format.bits, " bits need codes u32", packed, ", not ", describe(codes_));
  }
}

Shape QuantizedTensor::shape() const {
  return with_size(scales_.shape(), -1, scales_.size(-1) * format_.group_size);
}

std::int64_t QuantizedTensor::byte_count() const {
  return codes_.byte_count() + scales_.byte_count() + biases_.byte_count();
}

QuantizedTensor quantize(const Tensor& w, const Quantization& format) {
  check_format("quantize", format);
  check_float_matrix("quantize", "the weight", w);
  const std::int64_t size = format.group_size;
  if (w.size(-1) % size != 0) {
    refuse("quantize: the last axis of ", describe(w), " is no whole number of groups of ", size);
  }
  if (!all(is_finite(w))) refuse("quantize: ", describe(w), " holds an infinity or a NaN");

  const Tensor wide = contiguous(cast(w, DType::f32));
  const std::int64_t in_row = w.size(-1) / size;
  const std::int64_t words = words_in_group(format);
  const auto codes = allocate<std::uint32_t>(with_size(w.shape(), -1, in_row * words));
  const auto scales = allocate<float>(with_size(w.shape(), -1, in_row));
  const auto biases = allocate<float>(scales.tensor.shape());
  parallel_for(w.numel() / size, elementwise_grain / size, [&](Range groups) {
    for (std::int64_t g = groups.begin; g < groups.end; ++g) {
      const std::span<const float> group(data_of<float>(wide) + g * size, size);
      const Grid grid = encode_group(group, format.bits, codes.data + g * words);
      scales.data[g] = grid.scale;
      biases.data[g] = grid.bias;
    }
  });
  QuantizedTensor result(codes.tensor, cast(scales.tensor, w.dtype()),
                         cast(biases.tensor, w.dtype()), format);
  if (!all(is_finite(result.scales()))) {
    refuse("quantize: a group of ", describe(w), " spans more than an f32 can hold");
  }
  return result;
}

QuantizedTensor slice(const QuantizedTensor& global, const Slice& part) {
  if (part.global_shape() != global.shape()) {
    refuse("slice: ", to_string(part), " is not part of a quantized tensor ", global.shape());
  }
  const Quantization& format = global.format();
  return {slice_groups(global.codes(), words_in_group(format), part, format.group_size),
          slice_groups(global.scales(), 1, part, format.group_size),
          slice_groups(global.biases(), 1, part, format.group_size), format};
}

}  // namespace goldshard
