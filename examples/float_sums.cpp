// A float sum depends on the order of its terms, unless it is rounded only once.
#include <iomanip>
#include <iostream>
#include <numeric>
#include <set>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

// What a cluster does: each device adds up its own piece, and then the subtotals are added.
float add_subtotals(const std::vector<Tensor>& pieces) {
  float total = 0;
  for (const Tensor& piece : pieces) {
    const std::vector<float> terms = piece.to_vector<float>();
    total += std::accumulate(terms.begin(), terms.end(), 0.0F);
  }
  return total;
}

// A Sum only collects terms. Nothing is rounded until it is asked for its value.
float add_exactly(const std::vector<Tensor>& pieces) {
  Sum total = Sum::zero({});
  for (const Tensor& piece : pieces) total += Sum::over(piece, {0});
  return static_cast<float>(total.round(DType::f32).item());
}

int main() {
  const float big = 1e8F;
  claim("(1e8 + 1) - 1e8 is 0", (big + 1) - big == 0);
  claim("(1e8 - 1e8) + 1 is 1", (big - big) + 1 == 1);  // NOLINT(misc-redundant-expression)

  const Tensor x = normal({10000}, {.seed = 1});
  std::set<float> ordinary;
  std::set<float> exact;
  std::cout << std::fixed << std::setprecision(6) << "\npieces  subtotals     exact\n";
  for (const int count : {1, 2, 3, 4, 8}) {
    const std::vector<Tensor> pieces = split(x, 0, balanced_sizes(x.numel(), count));
    std::cout << count << "       " << add_subtotals(pieces) << "    " << add_exactly(pieces)
              << '\n';
    ordinary.insert(add_subtotals(pieces));
    exact.insert(add_exactly(pieces));
  }
  std::cout << '\n';
  claim("the sum of subtotals depends on the split", ordinary.size() > 1);
  claim("the exact sum does not", exact.size() == 1);
}
