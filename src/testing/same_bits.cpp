#include <goldshard/testing/same_bits.hpp>

#include <algorithm>
#include <cstring>
#include <limits>
#include <ostream>
#include <tuple>

#include "core/indexing.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"
#include "core/vectorized.hpp"

namespace goldshard {
namespace {

constexpr std::uint64_t nan_distance = std::numeric_limits<std::uint64_t>::max();

// Measures the distance between two bit patterns of one dtype.
class Ruler {
 public:
  explicit Ruler(DType dtype)
      : sign_(std::uint64_t{1} << (8 * size_of(dtype) - 1)),
        if_clear_(is_float(dtype) || dtype == DType::i8 || dtype == DType::i16 ||
                          dtype == DType::i32 || dtype == DType::i64
                      ? sign_
                      : 0),
        if_set_(is_float(dtype) ? ~std::uint64_t{0} : if_clear_),
        last_number_(!is_float(dtype) ? sign_
                     : dtype == DType::f8e4m3
                         ? 0x7e
                         : sign_ - (std::uint64_t{1} << (precision(dtype) - 1))) {}

  template <class Bits>
  [[nodiscard]] Bits distance(Bits a, Bits b) const {
    return static_cast<Bits>(std::max(place(a), place(b)) - std::min(place(a), place(b)));
  }
  template <class Bits>
  [[nodiscard]] bool is_nan(Bits bits) const {
    return static_cast<Bits>(bits & ~sign_) > static_cast<Bits>(last_number_);
  }

 private:
  // Numbers the dtype's values in ascending order.
  template <class Bits>
  [[nodiscard]] Bits place(Bits bits) const {
    const bool is_set = static_cast<Bits>(bits & sign_) != 0;
    return bits ^ (is_set ? static_cast<Bits>(if_set_) : static_cast<Bits>(if_clear_));
  }

  std::uint64_t sign_;
  // The bits that `place` flips, by the top one.
  std::uint64_t if_clear_;
  std::uint64_t if_set_;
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
  const auto at = [](const std::byte* all, std::int64_t i) {
    Bits bits = 0;
    std::memcpy(&bits, all + i * sizeof bits, sizeof bits);
    return bits;
  };
  // How many differ in a range, and by how many steps at most.
  const auto measured = [&](Range range) {
    std::pair<std::int64_t, std::uint64_t> found;
    vectorized([&] {
      std::int64_t differing = 0;
      Bits most = 0;
      Bits nans = 0;
      for (std::int64_t i = range.begin; i < range.end; ++i) {
        const Bits a = at(actual, i);
        const Bits b = at(expected, i);
        const Bits differs = a != b ? 1 : 0;
        differing += differs;
        most = std::max(most, ruler.distance(a, b));
        nans |= (ruler.is_nan(a) ? differs : 0) | (ruler.is_nan(b) ? differs : 0);
      }
      found = {differing, nans != 0 ? nan_distance : most};
    });
    return found;
  };
  std::int64_t i = 0;
  while (at(actual, i) == at(expected, i)) ++i;
  result.first =
      Difference{i, value(at(actual, i)), value(at(expected, i)), measured({i, i + 1}).second};
  std::tie(result.differing, result.max_ulps) = measured({i, result.elements});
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
