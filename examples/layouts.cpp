// One model on four ranks, cut in several ways: what a rank holds, and what it must send.
#include <algorithm>
#include <cstdint>
#include <iomanip>
#include <iostream>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

constexpr std::int64_t width = 32;
constexpr int blocks = 4;

struct Cost {
  std::int64_t weight_bytes = 0, sent_bytes = 0;
};

// One step of a stack of MLPs.
Cost step(const Group& world, const ParallelSizes& sizes, std::int64_t tokens) {
  const ParallelGroups groups = make_parallel_groups(world, sizes);
  const Range own = balanced_range(blocks, sizes.pipeline, groups.pipeline.rank());
  std::vector<std::pair<ColumnParallelLinear, RowParallelLinear>> mlps;
  Parameters parameters;
  for (std::int64_t i = own.begin; i < own.end; ++i) {
    const Linear up("up" + std::to_string(i), width, 4 * width, {.bias = false});
    const Linear down("down" + std::to_string(i), 4 * width, width, {.bias = false});
    mlps.push_back({{up, groups.tensor}, {down, groups.tensor}});
    parameters = parameters + mlps.back().first.parameters() + mlps.back().second.parameters();
  }
  Zero1 optimizer(parameters, groups, AdamW{});
  const Range mine = balanced_range(tokens, sizes.data, groups.data.rank());
  const Tensor samples = normal(Slice({tokens, width}).with(0, mine), {.name = "x"});

  Cost cost{.sent_bytes = -world.traffic().sent_bytes};
  run_pipeline(groups.pipeline, [&](int, const std::optional<Variable>& received) {
    Variable x = received ? *received : constant(samples);
    for (const auto& [up, down] : mlps) x = x + down(relu(up(x)));
    return x;
  });
  optimizer.step();
  cost.sent_bytes += world.traffic().sent_bytes;
  for (const Parameter& weight : parameters) cost.weight_bytes += weight.master().byte_count();
  return cost;
}

// Returns the KiB that the busiest rank sends, for a small batch and for a large one.
std::vector<std::int64_t> show(const std::string& name, const ParallelSizes& sizes) {
  std::vector<std::int64_t> sent;
  std::int64_t held = 0;
  for (const std::int64_t tokens : {32, 256}) {
    sent.push_back(0);
    for (const Cost& cost : run_ranks(4, [&](const Group& g) { return step(g, sizes, tokens); })) {
      held = std::max(held, cost.weight_bytes / 1024);
      sent.back() = std::max(sent.back(), cost.sent_bytes / 1024);
    }
  }
  std::cout << name << std::setw(8) << held << std::setw(17) << sent[0] << std::setw(18) << sent[1]
            << '\n';
  return sent;
}

int main() {
  std::cout << "KiB          weights  sent, 32 tokens  sent, 256 tokens\n";
  const auto data = show("data 4      ", {.data = 4});
  const auto tensor = show("tensor 4    ", {.tensor = 4});
  const auto pipeline = show("pipeline 4  ", {.pipeline = 4});

  claim("data ranks send the same for any batch", data[1] == data[0]);
  claim("tensor ranks send in proportion to the tokens", tensor[1] == 8 * tensor[0]);
  claim("so which of them sends less depends on the batch",
        tensor[0] < data[0] && tensor[1] > data[1]);
  claim("a pipeline sends least", pipeline[0] < tensor[0] && pipeline[1] < data[1]);
}
