// Data parallelism, and the same with ZeRO-1: less memory, the same traffic, the same weights.
#include <iostream>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

constexpr std::int64_t batch = 10;
constexpr int steps = 5;

struct Outcome {
  Tensor weight;
  std::int64_t state_bytes = 0;
  std::int64_t sent_bytes = 0;
};

template <class Strategy>  // DataParallel or Zero1
Outcome train(const Group& group) {
  const Linear model("model", 64, 32);
  Strategy optimizer(model.parameters(), group, AdamW{.lr = 0.01});
  const Range mine = balanced_range(batch, group.size(), group.rank());
  const std::int64_t set_up_bytes = group.traffic().sent_bytes;

  for (int step = 0; step < steps; ++step) {
    const Tensor x = normal({batch, 64}, {.name = "x", .step = step});
    const Tensor labels = random_integers({batch}, 32, {.name = "labels", .step = step});
    const Variable logits = model(constant(slice(x, 0, mine)));
    const Variable losses = cross_entropy(logits, slice(labels, 0, mine));
    backward(losses, full(losses.shape(), 1.0 / batch));  // The whole batch, not this rank's part.
    optimizer.step();                                     // Here the ranks meet.
  }

  Outcome outcome{model.weight().master(), 0, group.traffic().sent_bytes - set_up_bytes};
  for (const auto& [name, state] : optimizer.state().parameters) {
    for (const auto& [key, moment] : state.tensors) outcome.state_bytes += moment.byte_count();
  }
  return outcome;
}

void print(const std::string& name, const Outcome& outcome) {
  std::cout << name << outcome.state_bytes << " bytes of optimizer state, " << outcome.sent_bytes
            << " sent\n";
}

int main() {
  const Outcome dense = train<DataParallel>(Group());
  const Outcome replicated = run_ranks(4, train<DataParallel>)[3];
  const Outcome zero = run_ranks(4, train<Zero1>)[3];

  print("one rank:               ", dense);
  print("one of 4, DataParallel: ", replicated);
  print("one of 4, Zero1:        ", zero);
  claim("DataParallel ends with the dense weights", same_bits(replicated.weight, dense.weight));
  claim("so does Zero1", same_bits(zero.weight, dense.weight));
  claim("Zero1 keeps a quarter of the state", 4 * zero.state_bytes == replicated.state_bytes);
  const std::int64_t norm_bytes = 2 * 4 * 3 / 4;  // An all-reduce of one f32.
  claim("it sends the same, but for the gradient's norm",
        zero.sent_bytes == replicated.sent_bytes + steps * norm_bytes);
}
