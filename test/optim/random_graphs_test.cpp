// A search for graphs that are silently wrong. GOLDSHARD_GRAPHS=10000 makes it longer.

#include <array>
#include <cstdlib>

#include <doctest/doctest.h>

#include "optim/random_graph.hpp"

namespace goldshard::test {
namespace {

enum class Verdict { dense_bits, close, refused, wrong };

struct Finding {
  Verdict verdict = Verdict::dense_bits;
  std::string detail = {};
};

double largest(const Tensor& x) {
  return max(reshape(abs(cast(x, DType::f64)), {x.numel()}), 0).item();
}

Finding compare(const RandomGraph& graph, const Outcome& dense, bool strict) {
  std::vector<Outcome> ranks;
  try {
    ranks = run_ranks(graph.sizes.tensor * graph.sizes.data,
                      [&](const Group& world) { return graph.run(world); }, {.strict = strict});
  } catch (const Error& error) {
    return {Verdict::refused, error.what()};
  }
  Finding finding;
  for (const Outcome& rank : ranks) {
    if (rank.grad_norm != dense.grad_norm) finding = {Verdict::close, "the norm"};
    for (const auto& [name, shard] : rank.tensors) {
      const Shard& all = dense.tensors.at(name.starts_with("input") ? "input/0" : name);
      const Tensor expected = slice(all.value, shard.slice);
      if (same_bits(shard.value, expected)) continue;
      finding = {Verdict::close, name + ": " + to_string(same_bits(shard.value, expected))};
      // A thousand times what a few more roundings in f32 do. In bf16 they can do nearly anything.
      const double allowed = 1e-3 * (1 + dense.grad_norm + largest(all.value));
      if (graph.dtype == DType::f32 && !(largest(shard.value - expected) < allowed))
        return {Verdict::wrong, finding.detail};
    }
  }
  return finding;
}

TEST_CASE(
    "a random graph is refused, or right: to the bit in strict mode, and to rounding by default") {
  const char* wanted = std::getenv("GOLDSHARD_GRAPHS");  // NOLINT(concurrency-mt-unsafe)
  const int count = wanted != nullptr ? std::stoi(wanted) : 150;
  std::array<int, 4> flawed{};
  int refused = 0;
  for (int seed = 0; seed < count; ++seed) {
    const RandomGraph graph(seed);
    const Outcome dense = graph.run(Group());
    const Finding strict = compare(graph, dense, true);
    const Finding plain = compare(graph, dense, false);
    INFO("seed ", seed, "\nstrict: ", strict.detail, "\nplain: ", plain.detail);
    CHECK((strict.verdict == Verdict::dense_bits || strict.verdict == Verdict::refused));
    if (dense.flaw == Flaw::none) CHECK(strict.verdict == Verdict::dense_bits);
    if (strict.verdict == Verdict::dense_bits) CHECK(plain.verdict == Verdict::dense_bits);
    if (dense.flaw <= Flaw::rounding) CHECK(plain.verdict != Verdict::refused);
    CHECK(plain.verdict != Verdict::wrong);
    ++flawed.at(static_cast<int>(dense.flaw));
    refused += strict.verdict == Verdict::refused ? 1 : 0;
  }
  MESSAGE("graphs by flaw: ", flawed[0], " none, ", flawed[1], " rounding, ", flawed[2],
          " confusion, ", flawed[3], " omission; strict mode refused ", refused);
  for (const int graphs : flawed) CHECK(graphs > 0);
}

}  // namespace
}  // namespace goldshard::test
