#include "support/oracle.hpp"

#include <algorithm>
#include <cmath>
#include <random>

namespace goldshard::test {
namespace {

constexpr int point = 400;  // The position of the bit that is worth 1.

struct Format {
  int precision;
  int lowest;   // The exponent of the smallest subnormal.
  int highest;  // Values from 2^highest on are infinite.
};

Format format_of(DType dtype) {
  if (dtype == DType::f16) return {11, -24, 16};
  return dtype == DType::bf16 ? Format{8, -133, 128} : Format{24, -149, 128};
}

// Leaves binary digits, and returns whether the number was negative.
bool carry(std::vector<std::int64_t>& digits) {
  std::int64_t rest = 0;
  for (std::int64_t& digit : digits) {
    rest += digit;
    digit = rest & 1;
    rest >>= 1;
  }
  return rest < 0;
}

// Only the engine's own output is used, since distributions differ between standard libraries.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}
  int below(std::int64_t bound) { return static_cast<int>(engine_() % bound); }
  double sign() { return below(2) == 0 ? 1 : -1; }
  double bell() { return (below(1 << 30) - below(1 << 30)) * 0x1p-29; }

 private:
  std::mt19937_64 engine_;
};

double draw(const std::string& kind, const Format& format, bool left, Dice& dice) {
  if (kind == "wide")
    return std::ldexp(dice.bell(), dice.below(format.highest) - format.highest / 2);
  if (kind == "subnormal" && left) return std::ldexp(dice.bell(), format.lowest + dice.below(12));
  if (kind == "sparse") return dice.below(100) < 90 ? 0.0 * dice.sign() : dice.bell();
  if (kind == "near-tie") return left ? 0 : 1;
  if (kind == "non-finite" && dice.below(60) == 0) {
    return std::vector<double>{NAN, INFINITY, -INFINITY, 0,
                               std::ldexp(0.99, format.highest)}[dice.below(5)];
  }
  return dice.bell();
}

}  // namespace

void ExactSum::add(double x) {
  if (!std::isfinite(x)) non_finite_ += x;
  if (!std::isfinite(x) || x == 0) return;
  int exponent = 0;
  const auto whole = static_cast<std::int64_t>(std::ldexp(std::frexp(x, &exponent), 53));
  // Two halves, so that no count overflows.
  ones_.at(point + exponent - 53) += whole % (1 << 26);
  ones_.at(point + exponent - 27) += whole / (1 << 26);
}

double ExactSum::round(DType dtype, int divisor) const {
  if (non_finite_ != 0) return non_finite_;
  std::vector<std::int64_t> bits = ones_;
  const bool negative = carry(bits);
  if (negative) {
    for (std::size_t i = 0; i < bits.size(); ++i) bits[i] = -ones_[i];
    carry(bits);
  }
  std::int64_t remainder = 0;
  int top = -1;
  for (int i = static_cast<int>(bits.size()) - 1; i >= 0; --i) {
    remainder = 2 * remainder + bits[i];
    bits[i] = remainder / divisor;
    remainder %= divisor;
    if (top < 0 && bits[i] != 0) top = i;
  }
  if (top < 0) return 0;

  const Format format = format_of(dtype);
  const int last = std::max(top - format.precision + 1, point + format.lowest);
  double kept = 0;
  for (int i = top; i >= last; --i) kept = 2 * kept + static_cast<double>(bits[i]);
  const bool above_half =
      remainder != 0 || std::count(bits.begin(), bits.begin() + last - 1, 1) > 0;
  if (bits[last - 1] != 0 && (above_half || bits[last] != 0)) kept += 1;
  double magnitude = std::ldexp(kept, last - point);
  if (magnitude >= std::ldexp(1, format.highest)) magnitude = INFINITY;
  return negative ? -magnitude : magnitude;
}

bool ExactSum::is_within(double bound) const {
  for (const int sign : {1, -1}) {
    ExactSum slack;
    slack.add(bound);
    for (std::size_t i = 0; i < ones_.size(); ++i) slack.ones_[i] += sign * ones_[i];
    if (carry(slack.ones_)) return false;
  }
  return non_finite_ == 0 && std::isfinite(bound);
}

Tensor exact_matmul(const Tensor& a, const Tensor& b, DType dtype, const Tensor& bias) {
  const auto x = a.to_vector();
  const auto y = b.to_vector();
  const auto z = bias.to_vector();
  const std::int64_t depth = a.size(1);
  const std::int64_t columns = b.size(1);
  std::vector<double> out;
  for (std::int64_t i = 0; i < a.size(0); ++i) {
    for (std::int64_t j = 0; j < columns; ++j) {
      ExactSum total;
      for (std::int64_t k = 0; k < depth; ++k) total.add(x[i * depth + k] * y[k * columns + j]);
      if (!z.empty()) total.add(z[j]);
      out.push_back(total.round(dtype));
    }
  }
  return {{a.size(0), columns}, out, dtype};
}

Tensor exact_row_sums(const Tensor& x, DType dtype, int divisor) {
  const auto values = x.to_vector();
  std::vector<double> out;
  for (std::int64_t i = 0; i < x.size(0); ++i) {
    ExactSum total;
    for (std::int64_t k = 0; k < x.size(1); ++k) total.add(values[i * x.size(1) + k]);
    out.push_back(total.round(dtype, divisor));
  }
  return {{x.size(0)}, out, dtype};
}

const std::vector<std::string>& data_kinds() {
  static const std::vector<std::string> kinds{"normal",     "wide",     "subnormal", "sparse",
                                              "cancelling", "near-tie", "non-finite"};
  return kinds;
}

std::pair<Tensor, Tensor> hard_operands(const std::string& kind, const Shape& mkn, DType dtype,
                                        std::uint64_t seed) {
  const std::int64_t rows = mkn[0];
  const std::int64_t depth = mkn[1];
  const std::int64_t columns = mkn[2];
  const Format format = format_of(dtype);
  Dice dice(seed);
  std::vector<double> a(rows * depth);
  std::vector<double> b(depth * columns);
  for (double& value : a) value = draw(kind, format, true, dice);
  for (double& value : b) value = draw(kind, format, false, dice);

  // The second half undoes the first, so that only an odd last step is left, or nothing.
  for (std::int64_t k = 0; kind == "cancelling" && k < depth / 2; ++k) {
    const int scale = dice.below(format.highest / 2);
    std::copy_n(&b[k * columns], columns, &b[(k + depth / 2) * columns]);
    for (std::int64_t i = 0; i < rows; ++i) {
      a[i * depth + k] = std::ldexp(a[i * depth + k], scale);
      a[i * depth + k + depth / 2] = -a[i * depth + k];
    }
  }
  // A value, half of its last place in some format, and a nudge that f64 would lose, or none.
  for (std::int64_t i = 0; kind == "near-tie" && depth >= 3 && i < rows; ++i) {
    const int half = -std::vector{8, 11, 24}[dice.below(3)];
    const int start = dice.below(depth);
    a[i * depth + start] = 1 + dice.below(2) * std::ldexp(2, half);
    a[i * depth + (start + 1) % depth] = std::ldexp(1, half);
    a[i * depth + (start + 2) % depth] =
        (dice.below(3) - 1) * std::ldexp(1, format.lowest + dice.below(4));
  }
  return {Tensor({rows, depth}, a, dtype), Tensor({depth, columns}, b, dtype)};
}

std::vector<std::int64_t> ragged_sizes(std::int64_t size, int parts, std::uint64_t seed) {
  Dice dice(seed);
  std::vector<std::int64_t> sizes;
  for (int i = 1; i < parts; ++i) {
    sizes.push_back(dice.below(4) == 0 ? 0 : dice.below(size + 1));
    size -= sizes.back();
  }
  sizes.insert(sizes.begin() + dice.below(parts), size);
  return sizes;
}

}  // namespace goldshard::test
