#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <goldshard/nn/functions.hpp>
#include <goldshard/nn/layers.hpp>

#include "support/gradients.hpp"
#include "support/oracle.hpp"

namespace goldshard::test {
namespace {

using Block = std::function<Variable(const Variable&)>;

Variable called_once(const Block& block, const Variable& x) {
  return block(x);
}

TEST_CASE("recomputed blocks give the same bits, nested and with shared weights and inputs") {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const auto run = [&](decltype(called_once)* call) {
      const Linear layer("layer", 6, 6, {.dtype = dtype});
      const Variable x(noise({5, 6}, 1, dtype));
      const Variable gain(noise({6}, 2, dtype));
      const Block inner = [&](const Variable& v) {
        return v + dropout(gelu(layer(v)), {0.3, {.seed = 3}}) * gain;
      };
      const Block outer = [&](const Variable& v) { return call(inner, tanh(layer(v))) + v; };
      const Variable h = call(inner, x);
      const Variable y = call(outer, h) + h * x + call([](const Variable& v) { return v; }, h);
      backward(y, noise({5, 6}, 4, dtype));
      backward(y, noise({5, 6}, 5, dtype));
      return std::vector{y.value(), x.grad(), gain.grad(), layer.weight().grad()};
    };
    const std::vector<Tensor> plain = run(called_once);
    const std::vector<Tensor> again = run(recompute);
    for (std::size_t i = 0; i < plain.size(); ++i) CHECK(same_bits(again[i], plain[i]));
  }
}

TEST_CASE("a view of a parameter may be used before a recomputed block, in it and after it") {
  const auto run = [](decltype(called_once)* call) {
    const Parameter w("w", noise({4, 4}));
    const Variable view = transpose(w);
    const Block block = [&](const Variable& v) { return tanh(matmul(v, view)); };
    backward(sum(block(call(block, block(constant(noise({3, 4}, 2)))))));
    return w.grad();
  };
  CHECK(same_bits(run(recompute), run(called_once)));
}

TEST_CASE("recompute has the right derivative") {
  CHECK_GRADIENTS(recompute([w = x[1]](const Variable& v) { return tanh(linear(v, w)); }, x[0]),
                  noise({3, 4}), noise({2, 4}, 2));
}

TEST_CASE("a recomputed block's weights get their gradients when its input is a constant") {
  const Parameter w("w", full({}, 2));
  backward(recompute([&](const Variable& v) { return v * w; }, constant(full({}, 3))));
  CHECK(w.grad().item() == 3);
}

TEST_CASE("recompute keeps nothing from inside the block, and runs it once more") {
  std::vector<std::weak_ptr<const std::byte>> insides;
  const Block block = [&](const Variable& v) {
    const Variable inside = tanh(v);
    insides.push_back(inside.value().buffer().data);
    return exp(inside);
  };
  const Variable y = recompute(block, Variable(noise({4})));
  REQUIRE(insides.size() == 1);
  CHECK(insides[0].expired());
  backward(sum(y));
  CHECK(insides.size() == 2);
}

TEST_CASE("recompute refuses a block that changes, or that uses a result from outside") {
  const Variable x(noise({4}));
  double calls = 0;
  CHECK_REFUSES(backward(sum(recompute([&](const Variable& v) { return v * ++calls; }, x))),
                "other values the second time");
  const Variable outside = tanh(x);
  CHECK_REFUSES(backward(sum(recompute([&](const Variable& v) { return v * outside; }, x))),
                "compute that inside the block");
}

TEST_CASE("over many passes a weight's gradient stays exact, and lets go of old activations") {
  for (decltype(called_once)* call : {called_once, recompute}) {
    const auto [dy, x] = hard_operands("cancelling", {3, 4000, 8}, DType::f32, 1);
    const Parameter w("w", noise({3, 8}));
    std::vector<std::weak_ptr<const std::byte>> inputs;
    for (std::int64_t first = 0; first < 4000; first += 100) {
      const Tensor rows = clone(slice(x, 0, {first, first + 100}));
      inputs.push_back(rows.buffer().data);
      backward(call([&](const Variable& v) { return linear(v, w); }, constant(rows)),
               transpose(slice(dy, 1, {first, first + 100})));
    }
    CHECK(std::count_if(inputs.begin(), inputs.end(), [](auto& i) { return !i.expired(); }) < 8);
    CHECK(same_bits(w.grad(), exact_matmul(dy, x, DType::f32)));
  }
}

}  // namespace
}  // namespace goldshard::test
