// A ring all-reduce from sends and receives: what it costs, and why its bits depend on the ranks.
#include <iostream>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

Tensor ring_all_reduce(const Tensor& x, const Group& ring) {
  const int n = ring.size();
  const auto behind = [&](int places) { return (ring.rank() + n - places % n) % n; };
  const auto pass_on = [&](const Tensor& chunk) {
    return send_receive(chunk, ring, /*to=*/behind(n - 1), /*from=*/behind(1));
  };
  std::vector<Tensor> chunks = split(x, 0, balanced_sizes(x.numel(), n));

  // First lap, a reduce-scatter: add to what arrives. Chunk r is complete when it reaches rank r.
  for (int hop = 1; hop < n; ++hop)
    chunks[behind(hop + 1)] = pass_on(chunks[behind(hop)]) + chunks[behind(hop + 1)];

  // Second lap, an all-gather: keep what arrives.
  for (int hop = 1; hop < n; ++hop) chunks[behind(hop)] = pass_on(chunks[behind(hop - 1)]);
  return concatenate(chunks, 0);
}

struct Outcome {
  Tensor by_hand, library_ring, exact;
  std::int64_t sent_bytes;
};

Outcome reduce_three_ways(const Group& world) {
  const Tensor x = normal({1024}, {.name = "rank " + std::to_string(world.rank())});
  const Tensor by_hand = ring_all_reduce(x, world);
  const std::int64_t sent_bytes = world.traffic().sent_bytes;
  return {by_hand, all_reduce(x, world, {.algorithm = Algorithm::ring}), all_reduce(x, world),
          sent_bytes};
}

int main() {
  bool as_library = true;
  bool by_formula = true;
  bool exact_only_in_pairs = true;
  for (const int n : {2, 4, 8, 16}) {
    const Outcome outcome = run_ranks(n, reduce_three_ways).back();
    const BitComparison rounding = same_bits(outcome.by_hand, outcome.exact);
    std::cout << n << " ranks: each sends " << outcome.sent_bytes << " bytes; "
              << rounding.differing << " of 1024 sums are not the nearest f32\n";
    as_library = as_library && same_bits(outcome.by_hand, outcome.library_ring);
    by_formula = by_formula && outcome.sent_bytes == 2 * 4096 * (n - 1) / n;
    exact_only_in_pairs = exact_only_in_pairs && (rounding.differing == 0) == (n == 2);
  }
  claim("this ring has the bits of Algorithm::ring", as_library);
  claim("a rank sends 2 (n - 1) / n times the tensor's 4096 bytes", by_formula);
  claim("only two ranks get the exact result", exact_only_in_pairs);
}
