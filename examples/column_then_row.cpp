// An MLP that is split over four ranks has the bits of the dense one.
#include <iostream>

#include <goldshard/goldshard.hpp>

using namespace goldshard;

int main() {
  const Linear up("up", 64, 256);
  const Linear down("down", 256, 64);
  const Tensor x = normal({8, 64}, {.seed = 1});
  const Tensor dense = down(gelu(up(constant(x)))).value();

  const auto mlp = [&](const Group& group) {
    const ColumnParallelLinear column(up, group);  // Keeps 64 of the 256 outputs.
    const RowParallelLinear row(down, group);      // Keeps the same 64, as its inputs.
    return row(gelu(column(constant(x)))).value();
  };
  const Tensor exact = run_ranks(4, mlp)[0];
  const Tensor rounded = run_ranks(4, mlp, {.reduction = Reduction::rounded})[0];

  std::cout << "exact:   " << same_bits(exact, dense) << '\n';
  std::cout << "rounded: " << same_bits(rounded, dense) << '\n';
  return same_bits(exact, dense) && !same_bits(rounded, dense) ? 0 : 1;
}
