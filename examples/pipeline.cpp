// Three layers on three ranks, with the batch passing through them in four micro-batches.
#include <iostream>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

Linear layer(int number) {
  return {"layer" + std::to_string(number), 16, 16};
}

struct Outcome {
  Tensor gradient;
  std::string schedule;
};

int main() {
  const Tensor x = normal({12, 16}, {.name = "x"});
  const Tensor labels = random_integers({12}, 16, {.name = "labels"});

  const std::vector<Outcome> stages = run_ranks(3, [&](const Group& pipeline) {
    const Linear mine = layer(pipeline.rank());
    std::string schedule;
    const auto forward = [&](int m, const std::optional<Variable>& received) {
      const Range rows = balanced_range(12, 4, m);
      const Variable y = tanh(mine(received ? *received : constant(slice(x, 0, rows))));
      schedule += " F" + std::to_string(m);
      y.on_gradient([&, m](const Tensor&) { schedule += " B" + std::to_string(m); });
      return pipeline.rank() == 2 ? cross_entropy(y, slice(labels, 0, rows)) : y;
    };
    run_pipeline(pipeline, forward, {.micro_batches = 4, .loss_gradient = 1.0 / 12});
    return Outcome{mine.weight().grad(), schedule};
  });

  const std::vector<Linear> dense{layer(0), layer(1), layer(2)};
  Variable y = constant(x);
  for (const Linear& next : dense) y = tanh(next(y));
  backward(cross_entropy(y, labels), full({12}, 1.0 / 12));

  for (int i = 0; i < 3; ++i) {
    claim(
        "stage " + std::to_string(i) + " ran" + stages[i].schedule + " and has the dense gradient",
        same_bits(stages[i].gradient, dense[i].weight().grad()));
  }
}
