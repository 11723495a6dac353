#pragma once

#include <array>
#include <atomic>

#include "judge/statistics/in_order.hpp"
#include "judge/statistics/rows.hpp"

namespace goldshard {

/// A tensor of fewer elements is tested whole, since a sample would be too large a part of it.
inline constexpr std::int64_t least_sampled = 1 << 17;

/// The tests of a tensor that comes in pieces, so that its expectation never has to be held whole.
class Examination {
 public:
  Examination(const Shape& shape, double drift, bool has_detail);

  /// Of the elements from `first` on, in row-major order. Any thread may measure a piece, and the
  /// results must then be called in the pieces' order. Whole rows, or parts of a vector, may be
  /// left out.
  [[nodiscard]] Later measure(std::int64_t first, const Tensor& actual,
                              const Expectation& expected);
  /// Of all elements at once.
  void measure(const Tensor& actual, const Expectation& expected);
  [[nodiscard]] Mismatch finish();

 private:
  /// What the test of single elements has found in some of them.
  struct Elements {
    Mismatch worst{.test = Mismatch::Test::element, .resolution = HUGE_VAL};
    Mismatch not_finite{Mismatch::Test::finite, HUGE_VAL, 0, HUGE_VAL, 0, 0, HUGE_VAL};
    bool has_values = false;
    bool has_nans = false;
    bool has_infinities = false;

    void add_later(const Elements& later);
    void note(std::int64_t index, double value, double wanted, double tolerance);
  };
  /// The actual values, and then the fields of the expectation.
  using Chunks = std::array<const double*, 7>;

  Later measure(const std::vector<Reader>& readers, Range part, std::int64_t offset);
  bool measure(const Chunks& in, RowTests::Elements& kept, double* tolerances,
               Elements& found) const;

  std::int64_t count_;
  std::int64_t width_;
  double limit_;
  bool has_detail_;
  RowTests rows_;
  RowTests::Views open_row_ = {};
  Elements all_;
  std::atomic<double> worst_so_far_ = 0;
};

}  // namespace goldshard
