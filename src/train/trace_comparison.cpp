#include "train/trace_comparison.hpp"

#include <algorithm>
#include <map>

#include <goldshard/testing/same_bits.hpp>

#include "core/text.hpp"

namespace goldshard {
namespace {

// What the ranks have shown of one dense tensor.
struct Findings {
  const Tensor* dense = nullptr;
  std::int64_t covered = 0;
  std::map<std::string, std::int64_t> differing = {};  // By slice: the worst of its replicas.
  std::optional<FirstDifference> first = {};

  void add(const Traced& record, const Origin& origin) {
    if (!origin.is_replica) covered += record.value.numel();
    const BitComparison comparison = same_bits(record.value, slice(*dense, record.slice));
    if (comparison) return;
    std::int64_t& worst = differing[to_string(record.slice)];
    worst = std::max(worst, comparison.differing);
    if (first) return;
    first = {.rank = origin.rank, .problem = comparison.mismatch, .dtype = comparison.dtype};
    if (!comparison.first) return;
    first->index = record.slice.global_coordinates(comparison.first->index);
    first->dense = comparison.first->expected;
    first->sharded = comparison.first->actual;
    first->ulps = comparison.first->ulps;
  }

  // Elements that no rank showed must not pass for equal.
  void check_coverage() {
    if (covered == dense->numel()) return;
    differing = {{"", dense->numel()}};
    first = {.problem = text("the ranks hold ", covered, " of its ", dense->numel(), " elements")};
  }
};

}  // namespace

void TraceComparison::add_step(const Trace& dense, const Trace& mine, const Group& world) {
  ++step_;
  std::map<std::string, Findings> findings;
  for (const Traced& record : dense) findings[record.name].dense = &record.value;

  collect(mine, world, [&](const Traced& record, const Origin& origin) {
    const auto found = findings.find(record.name);
    if (found == findings.end())
      throw Error(
          text("rank ", origin.rank, " computed ", record.name, ", and the dense run did not"));
    found->second.add(record, origin);
    if (!origin.is_replica)
      sharded_digest.add(text(step_, "/", record.name), record.value, record.slice);
  });

  for (const Traced& record : dense) {
    dense_digest.add(text(step_, "/", record.name), record.value);
    Findings& found = findings.at(record.name);
    found.check_coverage();
    ++tensors;
    elements += record.value.numel();
    for (const auto& [place, count] : found.differing) differing += count;
    if (first || !found.first) continue;
    first = found.first;
    first->step = step_;
    first->tensor = record.name;
  }
}

}  // namespace goldshard
