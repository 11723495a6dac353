#include <goldshard/testing/same_bits.hpp>

#include <algorithm>
#include <cstring>
#include <limits>
#include <ostream>

#include "core/indexing.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

constexpr std::uint64_t nan_distance = std::numeric_limits<std::uint64_t>::max();

// Measures the distance between two bit patterns of one dtype.
class Ruler {
 public:
  explicit Ruler(DType dtype)
      : sign_(std::uint64_t{1} << (8 * size_of(dtype) - 1)),
        is_float_(is_float(dtype)),
        is_signed_(dtype == DType::i8 || dtype == DType::i16 || dtype == DType::i32 ||
                   dtype == DType::i64),
        last_number_(
            dtype == DType::f8e4m3 ? 0x7e : sign_ - (std::uint64_t{1} << (precision(dtype) - 1))) {}

  // `a` and `b` differ.
  [[nodiscard]] std::uint64_t distance(std::uint64_t a, std::uint64_t b) const {
    if (is_float_ && std::max(a & ~sign_, b & ~sign_) > last_number_) return nan_distance;
    return std::max(place(a), place(b)) - std::min(place(a), place(b));
  }

 private:
  // Numbers the dtype's values in ascending order.
  [[nodiscard]] std::uint64_t place(std::uint64_t bits) const {
    if (is_float_) return (bits & sign_) != 0 ? sign_ - 1 - (bits & ~sign_) : sign_ + bits;
    return is_signed_ ? bits ^ sign_ : bits;
  }

  std::uint64_t sign_;
  bool is_float_;
  bool is_signed_;
  std::uint64_t last_number_;  // Of a float: all above are NaNs.
};

template <class Bits>
void count_differences(const std::byte* actual, const std::byte* expected, BitComparison& result) {
  const Ruler ruler(result.dtype);
  const auto value = [&](Bits bits) {
    return Tensor::from_bytes({}, is_opaque(result.dtype) ? DType::u8 : result.dtype, &bits,
                              sizeof bits)
        .item();
  };
  for (std::int64_t i = 0; i < result.elements; ++i) {
    Bits a = 0;
    Bits b = 0;
    std::memcpy(&a, actual + i * sizeof a, sizeof a);
    std::memcpy(&b, expected + i * sizeof b, sizeof b);
    if (a == b) continue;
    const std::uint64_t ulps = ruler.distance(a, b);
    if (!result.first) result.first = Difference{i, value(a), value(b), ulps};
    result.max_ulps = std::max(result.max_ulps, ulps);
    ++result.differing;
  }
}

std::string format_value(double value, DType dtype) {
  const bool fits_f32 = is_float(dtype) && dtype != DType::f64;
  return fits_f32 ? format_number(static_cast<float>(value)) : format_number(value);
}

std::string format_ulps(std::uint64_t ulps) {
  return ulps == nan_distance ? "no finite distance" : text(ulps, ulps == 1 ? " ulp" : " ulps");
}

}  // namespace

std::uint64_t ulp_distance(double a, double b, DType dtype) {
  return same_bits(full({}, a, dtype), full({}, b, dtype)).max_ulps;
}

BitComparison same_bits(const Tensor& actual, const Tensor& expected) {
  BitComparison result{
      .shape = expected.shape(), .dtype = expected.dtype(), .elements = expected.numel()};
  if (actual.shape() != expected.shape() || actual.dtype() != expected.dtype()) {
    result.differing = result.elements;
    result.mismatch = text("got ", describe(actual), " instead of ", describe(expected));
    return result;
  }
  const Buffer actual_bytes = actual.buffer();
  const Buffer expected_bytes = expected.buffer();
  const std::byte* a = actual_bytes.data.get();
  const std::byte* b = expected_bytes.data.get();
  if (result.elements == 0 || a == b || std::memcmp(a, b, actual_bytes.size) == 0) return result;

  const std::int64_t width = size_of(result.dtype);
  if (width == 1) count_differences<std::uint8_t>(a, b, result);
  if (width == 2) count_differences<std::uint16_t>(a, b, result);
  if (width == 4) count_differences<std::uint32_t>(a, b, result);
  if (width == 8) count_differences<std::uint64_t>(a, b, result);
  return result;
}

std::string to_string(const BitComparison& comparison) {
  if (!comparison.mismatch.empty()) return comparison.mismatch;
  if (comparison.elements != numel(comparison.shape)) return "nothing was compared";
  const DType dtype = comparison.dtype;
  const std::string all = text(comparison.elements, " elements of ", dtype, comparison.shape);
  if (!comparison.first) return text("all ", all, " have the same bits");

  const Difference& first = *comparison.first;
  std::string out =
      text(comparison.differing, " of ", all, comparison.differing == 1 ? " differs" : " differ",
           "; the first, at ", coordinates(comparison.shape, first.index), ", is ",
           format_value(first.actual, dtype), " instead of ", format_value(first.expected, dtype),
           " (", format_ulps(first.ulps), ")");
  if (comparison.max_ulps > first.ulps) {
    out += text("; the worst: ", format_ulps(comparison.max_ulps));
  }
  return out;
}

std::ostream& operator<<(std::ostream& out, const BitComparison& comparison) {
  return out << to_string(comparison);
}

}  // namespace goldshard
