// Recomputation: keep only each block's input, and run the block again in backward.
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

struct Outcome {
  Tensor gradient;
  std::string order;
  int kept = 0;
};

enum class Keep { everything, inputs };

Outcome run(Keep keep) {
  const Linear up("up", 16, 64);
  const Linear down("down", 64, 16);
  std::string order;
  std::vector<std::weak_ptr<const std::byte>> middles;  // These expire when a tensor is freed.

  Variable x(normal({32, 16}, {.name = "x"}));
  for (int number = 0; number < 4; ++number) {
    const auto block = [&, number](const Variable& input) {
      order += " " + std::to_string(number);
      const Variable middle = dropout(gelu(up(input)), {0.1, {.name = "dropout", .step = number}});
      middles.push_back(middle.value().buffer().data);
      return input + down(middle);
    };
    x = keep == Keep::inputs ? recompute(block, x) : block(x);
  }

  int kept = 0;
  for (const auto& middle : middles) kept += middle.expired() ? 0 : 1;
  order += ", backward";
  backward(sum(x * x));
  return {up.weight().grad(), order, kept};
}

int main() {
  const Outcome plain = run(Keep::everything);
  const Outcome again = run(Keep::inputs);

  std::cout << "plain:      blocks" << plain.order << "\nrecomputed: blocks" << again.order << '\n';
  claim("the plain run keeps four wide middles for backward", plain.kept == 4);
  claim("the other keeps none", again.kept == 0);
  claim("their gradients have the same bits", same_bits(again.gradient, plain.gradient));
}
