#pragma once

#include <array>
#include <vector>

#include "judge/statistics/mismatch.hpp"
#include "tensor/reader.hpp"

namespace goldshard {

/// The tests of many elements together: of their root mean square error, and of its part that is a
/// multiple of the values. They are made of each row, of blocks along each other axis, and of all.
class RowTests {
 public:
  /// A few elements, with the fields of an `Expectation`. One that does not count has zeros in all.
  struct Elements {
    /// They fit in the first-level cache. With a gap, the arrays do not compete for its sets.
    static constexpr std::int64_t most = 512;
    using Array = std::array<double, most + 8>;

    alignas(64) Array value;
    Array error;
    Array error_stddev;
    Array peak;
    Array in_row;
    Array in_all;
    std::int64_t size;
  };

  struct Sums {
    double count = 0;
    // Of squares.
    double values = 0;
    double errors = 0;
    double variance = 0;
    double in_all = 0;
    // The largest variance that one element has, and that one row shares.
    double of_element = 0;
    double of_row = 0;
    // Of each error times its value, and the variance, common part and bias of that.
    double lean = 0;
    double lean_variance = 0;
    double lean_in_all = 0;
    double lean_bias = 0;
    // The part of that which one row shares.
    double lean_in_row = 0;

    void operator+=(const Sums& other);
  };
  /// Of elements as they are, which sees a few large ones that are all slightly off, and in units
  /// of their own σ, which sees small ones beside them.
  using Views = std::array<Sums, 2>;

  /// Unless `knows_rows`, `in_row` is a guess on the safe side, which a whole tensor does not need.
  RowTests(const Shape& shape, double drift, bool knows_rows);

  /// Adds a part of those elements, which lies in one row, to that row's sums, on any thread.
  void gather(const Elements& elements, Range part, Views& row) const;
  /// Adds the sums of more of the same row.
  void extend(Views& row, const Views& more) const;
  void add_row(std::int64_t index, Views row);
  /// The test that comes closest to failing, with the best resolution of any.
  [[nodiscard]] Mismatch finish();

 private:
  template <class Name>
  void test(const Views& group, double limit, bool is_all, Name name);

  Shape rows_;
  double drift_;
  bool knows_rows_;
  double row_limit_;
  Views all_ = {};
  std::vector<std::vector<Views>> slabs_;  // For each index of each axis but the last.
  Mismatch worst_ = {.resolution = HUGE_VAL};
};

}  // namespace goldshard
