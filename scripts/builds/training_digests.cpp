// Prints the digests of three runs of 100 steps, which between them use every dtype and both
// models. scripts/check-builds builds it in many ways, which is much quicker than the whole
// program.

#include <iostream>

#include <goldshard/comm/run_ranks.hpp>

#include "train/digest.hpp"
#include "train/trainer.hpp"

namespace goldshard {
namespace {

// As `goldshard train --tp 2 --batch 2 --seq 6 --steps 100`.
std::string training_digest(const std::string& model, const Recipe& recipe) {
  const ModelSource source = open_model(model, 0);
  const Job job{source, open_batches({.batch = 2, .seq = 6}, source.config, 0), recipe};
  return run_ranks(2, [&](const Group& world) {
    Trainer trainer(job, {.tp = 2}, world);
    for (int step = 0; step < 100; ++step) trainer.step(step);
    Digest digest;
    collect(trainer.state(), world, [&](const Traced& record, const Origin& origin) {
      if (!origin.is_replica) digest.add(record.name, record.value, record.slice);
    });
    return digest.hex();
  })[0];
}

}  // namespace
}  // namespace goldshard

int main() {
  using namespace goldshard;
  std::cout << training_digest("tiny-llama", {.dropout = 0.1}) << ' '
            << training_digest("tiny-llama", {.dtype = DType::f16}) << ' '
            << training_digest("tiny-gpt2", {.dtype = DType::bf16, .dropout = 0.1}) << '\n';
}
