#pragma once

#include <functional>
#include <iosfwd>
#include <string>
#include <vector>

#include <goldshard/autodiff/variable.hpp>
#include <goldshard/testing/verdict.hpp>

namespace goldshard {

struct GradientCheckOptions {
  double step = 1e-5;
  /// An element may be off by this, times the larger of 1 and its size.
  double tolerance = 1e-7;
};

/// What `check_gradients` found.
struct GradientCheck {
  /// Whether `status` is `pass`.
  bool passed = false;
  /// The element that is furthest off, with both of its values; or why the check is inconclusive.
  std::string worst = "nothing was checked";
  Status status = Status::inconclusive;

  explicit operator bool() const { return passed; }
  template <detail::AssertionResult Result>
  operator Result() const {  // NOLINT(google-explicit-constructor)
    return Result(static_cast<bool>(*this)) << *this;
  }
};

std::ostream& operator<<(std::ostream& out, const GradientCheck& check);

/// Compares `backward` with central differences, for every element of every input, in f64.
/// The output is weighted at random, since a gradient of all ones hides misplaced elements.
/// It is inconclusive if an input's gradient is not zero, but so small that an error of 5% would
/// pass.
[[nodiscard]] GradientCheck check_gradients(
    const std::function<Variable(const std::vector<Variable>&)>& function,
    const std::vector<Tensor>& inputs, const GradientCheckOptions& options = {});

}  // namespace goldshard
