#include "support/gradients.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("a gradient is one sum over all uses, through views too") {
  // In bf16, adding these one at a time would lose both ones.
  const Variable x(ones({1, 1}, DType::bf16));
  backward(sum(x * 1.0) + sum(reshape(x, {1}) * 256.0) + sum(transpose(x) * 1.0));
  CHECK(x.grad().item() == 258);
}

TEST_CASE("an activation's gradient is rounded when its producer runs backward") {
  const Variable x(ones({}, DType::bf16));
  const Variable y = x * 3.0;
  Tensor seen;
  y.on_gradient([&](const Tensor& gradient) { seen = gradient; });
  backward(y * 256.0 + y);
  CHECK(seen.item() == 256);
  CHECK(x.grad().item() == 768);
}

TEST_CASE("gradients add up over calls until they are cleared") {
  const Variable x(Tensor({2}, {1, 2}));
  const Variable loss = sum(x * x);
  backward(loss);
  backward(loss);
  CHECK(same_bits(x.grad(), Tensor({2}, {4, 8})));
  x.clear_grad();
  CHECK(same_bits(x.grad(), zeros({2})));
}

TEST_CASE("a long chain of ops overflows no stack") {
  const Variable x(zeros({}));
  Variable y = x;
  for (int i = 0; i < 100'000; ++i)
    y = record_view("same", y.value(), {y}, [](const Sum& dy) { return Gradients{dy}; });
  backward(y);
  CHECK(x.grad().item() == 1);
}

TEST_CASE("misuse is refused") {
  const Variable x(ones({2}));
  CHECK_REFUSES(backward(x * x), "needs a seed");
  CHECK_REFUSES(backward(x, ones({3})), "the seed is f32[3]");
  CHECK_REFUSES(backward(sum(constant(ones({2})))), "constants alone");
  CHECK_REFUSES((x * x).grad(), "only inputs");
  CHECK_REFUSES(Variable(arange(2)), "needs a float tensor");
  const Variable bad =
      record("bad", ones({}), {x}, [](const Tensor& dy) { return Gradients{Sum(dy)}; });
  CHECK_REFUSES(backward(bad), "bad gave a gradient of shape []");
}

TEST_CASE("replacing rows one by one does not multiply the terms of a gradient") {
  constexpr std::int64_t rows = 64;  // A term for each way through the views would make 2^64.
  const Variable x(noise({rows, 3}));
  Variable y = x;
  for (std::int64_t i = 0; i < rows; ++i) {
    y = concatenate(
        {slice(y, 0, {0, i}), tanh(slice(y, 0, {i, i + 1})), slice(y, 0, {i + 1, rows})}, 0);
  }
  const Variable at_once(x.value());
  const Tensor weights = normal({rows, 3}, {.seed = 5});
  backward(y * 2.0, weights);
  backward(tanh(at_once) * 2.0, weights);
  CHECK(same_bits(x.grad(), at_once.grad()));
}

TEST_CASE("a long chain of views needs no deep stack") {
  const Variable x(noise({2, 3, 2}));
  Variable y = x;
  for (int i = 0; i < 60'000; ++i) y = transpose(y, 0, 1);
  backward(y * 2.0, x.value());
  CHECK(same_bits(x.grad(), 2 * x.value()));
}

}  // namespace
}  // namespace goldshard::test
