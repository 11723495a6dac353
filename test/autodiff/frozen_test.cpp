// A gradient that nobody clears gains terms at every step.

#include <algorithm>

#include <goldshard/goldshard.hpp>

#include "support/checks.hpp"
#include "support/oracle.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("a gradient that is never cleared lets go of old operands, and stays exact") {
  constexpr int steps = 12;
  for (const std::string& kind : data_kinds()) {
    CAPTURE(kind);
    const Parameter frozen("frozen", ones({3, 4}));
    std::vector<std::weak_ptr<const std::byte>> operands;
    const auto [dy, x] = hard_operands(kind, {3, steps * 4000, 4}, DType::f32, 1);
    for (int step = 0; step < steps; ++step) {
      const Range rows = balanced_range(x.size(0), steps, step);
      const Tensor input = slice(x, 0, rows) * 1;
      operands.emplace_back(input.buffer().data);
      backward(linear(constant(input), frozen), transpose(slice(dy, 1, rows)));
    }
    CHECK(std::count_if(operands.begin(), operands.end(),
                        [](const auto& operand) { return !operand.expired(); }) <= 4);
    CHECK(same_bits(frozen.grad(), exact_matmul(dy, x, DType::f32)));
  }
}

}  // namespace
}  // namespace goldshard::test
