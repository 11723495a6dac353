// Backward, an op of your own, and why a gradient is one sum.
#include <iostream>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

// y = x Wᵀ, with x [N, In], W [Out, In] and y [N, Out].
Variable my_linear(const Variable& x, const Variable& w) {
  const auto derivative = [x = x.value(), w = w.value()](const Tensor& dy) {
    return Gradients{Sum::matmul(dy, w),              // dx [N, In], a sum over Out
                     Sum::matmul(transpose(dy), x)};  // dW [Out, In], a sum over N
  };
  return record("my_linear", matmul(x.value(), transpose(w.value())), {x, w}, derivative);
}

int main() {
  const Variable v(Tensor({3}, {1, 2, 3}));
  backward(sum(v * v));
  std::cout << "the gradient of the sum of squares is " << v.grad() << '\n';
  claim("that is 2 v", same_bits(v.grad(), 2 * v.value()));

  const Tensor x = normal({12, 16}, {.name = "x"});
  const Tensor w = normal({8, 16}, {.name = "w"});
  const auto of_both = [](const std::vector<Variable>& in) { return my_linear(in[0], in[1]); };
  claim("my_linear agrees with finite differences", check_gradients(of_both, {x, w}).passed);

  const auto run = [](const Tensor& samples, const Variable& weight) {
    backward(sum(tanh(my_linear(constant(samples), weight))));
  };
  const Variable whole(w);
  run(x, whole);

  const Variable accumulated(w);
  Tensor added = zeros(w.shape());
  for (const Tensor& samples : split(x, 0, {5, 4, 3})) {
    run(samples, accumulated);  // Its gradient gains more terms.
    const Variable fresh(w);
    run(samples, fresh);
    added = added + fresh.grad();  // What frameworks do: round each part, then add.
  }
  claim("three batches give the gradient of one", same_bits(accumulated.grad(), whole.grad()));
  const std::int64_t differing = same_bits(added, whole.grad()).differing;
  claim("adding three rounded gradients changes " + std::to_string(differing) + " of 128 elements",
        differing > 0);

  const Tensor bias = normal({12, 8}, {.name = "bias"});
  const auto across_ranks = [&](const Group& group) {
    const Range mine = balanced_range(16, group.size(), group.rank());
    const Sum products = Sum::matmul(slice(x, 1, mine), transpose(slice(w, 1, mine)));
    return (products.partial_over(group) + Sum(bias)).round(DType::f32);
  };
  const Tensor dense = (Sum::matmul(x, transpose(w)) + Sum(bias)).round(DType::f32);
  claim("five ranks give the product of one", same_bits(run_ranks(5, across_ranks)[4], dense));
}
