// What a training step keeps in memory, and which part of it grows with the batch.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iostream>
#include <memory>
#include <utility>
#include <vector>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

// Counts the bytes of the watched tensors that have not been freed.
class Watch {
 public:
  Variable operator()(const Variable& x) {
    watched_.emplace_back(x.value().buffer().data, x.value().byte_count());
    return x;
  }
  [[nodiscard]] std::int64_t bytes() const {
    std::int64_t total = 0;
    for (const auto& [memory, size] : watched_) total += memory.expired() ? 0 : size;
    return total;
  }

 private:
  std::vector<std::pair<std::weak_ptr<const std::byte>, std::int64_t>> watched_;
};

struct Usage {
  std::int64_t weights = 0, gradients = 0, moments = 0, activations = 0;
  Tensor updated = {};
};

Usage step(std::int64_t tokens, int micro_batches) {
  const Linear first("first", 64, 64, {.bias = false});
  const Linear second("second", 64, 64, {.bias = false});
  Optimizer optimizer(first.parameters() + second.parameters(), AdamW{});
  const Tensor batch = normal({tokens, 64}, {.name = "x"});
  Usage usage;

  Watch watch;
  for (const Tensor& x : split(batch, 0, balanced_sizes(tokens, micro_batches))) {
    Variable y = constant(x);
    for (const Linear& layer : {first, second}) y = watch(tanh(watch(layer(y))));
    usage.activations = std::max(usage.activations, watch.bytes());  // Just before backward.
    backward(sum(y));
  }
  const StepReport report = optimizer.step();

  usage.weights = first.weight().master().byte_count() + second.weight().master().byte_count();
  for (const auto& [name, gradient] : report.gradients)
    usage.gradients += gradient.value.byte_count();
  for (const auto& [name, state] : optimizer.state().parameters) {
    for (const auto& [key, moment] : state.tensors) usage.moments += moment.byte_count();
  }
  usage.updated = first.weight().master();
  std::cout << tokens << " tokens in " << micro_batches << ": weights " << usage.weights / 1024
            << ", gradients " << usage.gradients / 1024 << ", moments " << usage.moments / 1024
            << ", activations " << usage.activations / 1024 << " KiB\n";
  return usage;
}

int main() {
  const Usage small = step(256, 1);
  const Usage large = step(1024, 1);
  const Usage in_turns = step(1024, 4);

  claim("the state takes 16 bytes for each weight",
        large.weights + large.gradients + large.moments == 16 * 2 * 64 * 64);
  claim("four times the tokens take four times the activations",
        large.activations == 4 * small.activations);
  claim("micro-batches take less than half of that", 2 * in_turns.activations < large.activations);
  claim("and end with the same weights", same_bits(in_turns.updated, large.updated));
}
