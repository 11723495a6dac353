// An MLP over three ranks must have the dense bits, whatever flags this project is built with.
#include <iostream>

#include <goldshard/goldshard.hpp>

using namespace goldshard;

int main() {
  const Linear up("up", 16, 40);
  const Linear down("down", 40, 16);
  const Tensor x = normal({5, 16}, {.seed = 1});
  const Tensor dense = down(gelu(up(constant(x)))).value();

  const std::vector<Tensor> outputs = run_ranks(3, [&](const Group& group) {
    const ColumnParallelLinear column(up, group, {.sharding = {Split::balanced}});
    const RowParallelLinear row(down, group, {.sharding = {Split::balanced}});
    return row(gelu(column(constant(x)))).value();
  });
  std::vector<BitComparison> results;
  for (const Tensor& y : outputs) results.push_back(same_bits(y, dense));

  // Under -ffast-math the first would be reordered, and the second flushed to zero.
  results.push_back(same_bits(sum(Tensor({3}, {1e30, 1, -1e30})), ones({})));
  results.push_back(same_bits(full({}, 0x1p-100) * 0x1p-49,
                              Tensor::from_buffer({}, DType::f32, ones({}, DType::i32).buffer())));

  bool passed = true;
  for (const BitComparison& result : results) {
    std::cout << result << '\n';
    if (!result) passed = false;
  }
  return passed ? 0 : 1;
}
