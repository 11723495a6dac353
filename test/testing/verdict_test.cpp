#include <sstream>

#include <doctest/doctest.h>

#include <goldshard/goldshard.hpp>

namespace goldshard {
namespace {

// As much of GoogleTest's AssertionResult as EXPECT_TRUE uses.
class Assertion {
 public:
  explicit Assertion(bool success) : success_(success) {}

  Assertion& operator<<(const auto& reason) {
    message_ += (std::ostringstream() << reason).str();
    return *this;
  }
  [[nodiscard]] bool success() const { return success_; }
  [[nodiscard]] const std::string& failure_message() const { return message_; }

 private:
  bool success_;
  std::string message_;
};

void check_fails_with(const auto& verdict, const char* words) {
  const Assertion assertion = verdict;
  CHECK_FALSE(assertion.success());
  CHECK(assertion.failure_message().find(words) != std::string::npos);
  CHECK(doctest::toString(verdict) == doctest::Contains(words));
}

TEST_CASE("every verdict gives its reason to doctest and to GoogleTest") {
  check_fails_with(same_bits(ones({2}), zeros({2})), "2 of 2 elements");
  check_fails_with(GradientCheck{.passed = false, .worst = "input 0", .status = Status::fail},
                   "input 0");
  check_fails_with(ConformanceReport{.checks = {{"order", "swapped"}}, .vendor = {}}, "swapped");
}

TEST_CASE("a verdict that nothing has filled in is false") {
  check_fails_with(BitComparison{}, "nothing was compared");
  check_fails_with(GradientCheck{}, "nothing was checked");
  check_fails_with(ConformanceReport{}, "No message passed");
  CHECK(same_bits(zeros({0, 3}), ones({0, 3})));
}

TEST_CASE("a gradient check that a wrong derivative would pass is inconclusive") {
  const Tensor x = normal({3}, {});
  const auto with_factors = [&](double first, double second) {
    return check_gradients(
        [=](const std::vector<Variable>& v) { return first * v[0] + second * v[1]; }, {x, x});
  };
  CHECK(with_factors(1, 1e-3).status == Status::pass);
  CHECK(with_factors(1, 0).passed);  // A gradient may be zero, as a key's bias has it.
  CHECK(with_factors(1, 1e-7).status == Status::inconclusive);
  check_fails_with(with_factors(1e-9, 1e-9), "an error of 5% would pass");
}

}  // namespace
}  // namespace goldshard
