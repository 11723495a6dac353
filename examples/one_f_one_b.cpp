// Two schedules for one pipeline: the same gradients, with fewer micro-batches under way.
#include <algorithm>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

constexpr int stages = 3;
constexpr int micro_batches = 6;

struct Outcome {
  Tensor gradient = {};
  std::string order = {};
  int most_under_way = 0;
};

Outcome stage(const Group& pipeline, Schedule schedule) {
  const Linear mine("layer" + std::to_string(pipeline.rank()), 16, 16);
  Outcome outcome;
  int under_way = 0;
  const auto forward = [&](int m, const std::optional<Variable>& received) {
    Variable y = tanh(mine(received ? *received : constant(normal({4, 16}, {.step = m}))));
    outcome.order += " F" + std::to_string(m);
    outcome.most_under_way = std::max(outcome.most_under_way, ++under_way);
    y.on_gradient([&, m](const Tensor&) {
      outcome.order += " B" + std::to_string(m);
      --under_way;
    });
    return y;
  };
  run_pipeline(pipeline, forward, {.micro_batches = micro_batches, .schedule = schedule});
  outcome.gradient = mine.weight().grad();
  return outcome;
}

std::vector<Outcome> show(const std::string& name, Schedule schedule) {
  std::vector<Outcome> all = run_ranks(stages, [&](const Group& g) { return stage(g, schedule); });
  std::cout << name << '\n';
  for (int s = 0; s < stages; ++s)
    std::cout << "  stage " << s << ':' << all[s].order << ", holds " << all[s].most_under_way
              << '\n';
  return all;
}

int main() {
  const std::vector<Outcome> gpipe = show("GPipe", Schedule::gpipe);
  const std::vector<Outcome> turns = show("1F1B", Schedule::one_forward_one_backward);

  bool is_bounded = true;
  bool is_same = true;
  for (int s = 0; s < stages; ++s) {
    is_bounded = is_bounded && turns[s].most_under_way == std::min(stages - s, micro_batches);
    is_same = is_same && same_bits(turns[s].gradient, gpipe[s].gradient);
  }
  claim("under 1F1B, stage s of p holds at most p - s micro-batches", is_bounded);
  claim("both schedules give the same gradients", is_same);
}
