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
  check_fails_with(GradientCheck{.passed = false, .worst = "input 0"}, "input 0");
  check_fails_with(ConformanceReport{.checks = {{"order", "swapped"}}, .vendor = {}}, "swapped");
}

}  // namespace
}  // namespace goldshard
