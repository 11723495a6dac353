#include <goldshard/core/slice.hpp>

#include <sstream>

#include "core/indexing.hpp"
#include "support/checks.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("the first parts of a balanced split take one more") {
  CHECK(balanced_sizes(7, 3) == Shape{3, 2, 2});
  CHECK(balanced_sizes(2, 4) == Shape{1, 1, 0, 0});
  CHECK(range_of({2, 2, 1, 0}, 3) == Range{5, 5});
}

TEST_CASE("ranges, slices and dtypes print as themselves in a failed check") {
  CHECK(doctest::toString(Range{2, 5}) == "[2, 5)");
  CHECK(doctest::toString(Slice({4}).with(0, Range{1, 3})) == "[1:3] of [4]");
  CHECK((std::ostringstream() << DType::bf16).str() == "bf16");
}

TEST_CASE("sizes beyond 32 bits are exact") {
  const Shape shape{65537, 32768};
  CHECK(numel(shape) == 2'147'516'416);
  CHECK(balanced_range(numel(shape), 4, 3) == Range{3LL * 536'879'104, 2'147'516'416});
  std::vector<Run> runs;
  for_each_run(Slice(shape).with(0, Range{65536, 65537}),
               [&](const Run& run) { runs.push_back(run); });
  REQUIRE(runs.size() == 1);
  CHECK(runs[0].global == 1LL << 31);
  CHECK_REFUSES(numel({1LL << 40, 1LL << 40}), "too many elements");
}

TEST_CASE("a slice maps local indices to global ones") {
  const Slice fused = Slice({4, 12}).with(1, {{0, 2}, {6, 8}});
  CHECK(fused.local_shape() == Shape{4, 4});
  CHECK(fused.global_coordinates(7) == Shape{1, 7});
  CHECK(to_string(fused.narrow(1, {1, 3})) == "[0:4, 1:2+6:7] of [4, 12]");
  CHECK_FALSE(fused.is_whole());
  CHECK(fused.with(1, {{0, 5}, {5, 5}, {5, 12}}).is_whole());
  CHECK_REFUSES(fused.with(1, {{0, 3}, {2, 4}}), "overlap");
  CHECK_REFUSES(fused.with(0, Range{3, 5}), "does not fit");
}

}  // namespace
}  // namespace goldshard::test
