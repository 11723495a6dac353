#pragma once

#include <string>
#include <vector>

#include <goldshard/comm/group.hpp>
#include <goldshard/core/slice.hpp>
#include <goldshard/parallel/context.hpp>
#include <goldshard/parallel/groups.hpp>
#include <goldshard/parallel/pipeline.hpp>

namespace goldshard {

/// In the order of `make_parallel_groups`: neighbouring ranks differ along the first.
enum class Axis { tensor, context, data, pipeline };

/// How the work is split. With exact reductions it changes no bit. By default, the dense run.
struct Layout {
  int tp = 1;
  int dp = 1;
  int pp = 1;
  bool sequence_parallel = false;
  int micro_batches = 1;
  int zero = 1;
  Reduction reduction = Reduction::exact;
  int cp = 1;
  ContextOrder cp_order = ContextOrder::zigzag;
  /// It divides dp · cp, and adds no ranks.
  int ep = 1;
  Schedule schedule = Schedule::gpipe;
  bool recompute = false;

  [[nodiscard]] int ranks() const { return tp * cp * dp * pp; }
  /// The ranks that apply one weight to other tokens.
  [[nodiscard]] int replicas() const { return dp * cp; }
  [[nodiscard]] int size(Axis axis) const;
  /// A rank's coordinate.
  [[nodiscard]] int index(int rank, Axis axis) const;
  /// The rank that has `coordinate` on `axis`, and is otherwise where `rank` is.
  [[nodiscard]] int peer(int rank, Axis axis, int coordinate) const;
  /// A rank's balanced share of so many items.
  [[nodiscard]] Range share(int rank, Axis axis, std::int64_t items) const;
  /// Of rows of this length: the positions of a rank's queries, and those of them that it holds
  /// between blocks.
  [[nodiscard]] std::vector<Range> queries(int rank, std::int64_t length) const;
  [[nodiscard]] std::vector<Range> positions(int rank, std::int64_t length) const;
  /// Its place among the `ep` ranks.
  [[nodiscard]] int expert_index(int rank) const { return rank / tp % ep; }
  /// One micro-batch of a rank's `samples`.
  [[nodiscard]] Range micro_batch(Range samples, int number) const;
  /// Collective.
  [[nodiscard]] ParallelGroups groups(const Group& world) const;
};

/// Throws InputError unless the sizes fit each other.
void check_sizes(const Layout& layout);

/// As the command line would say it, without dashes or defaults: "tp 2, dp 2, zero 0".
[[nodiscard]] std::string to_string(const Layout& layout);

}  // namespace goldshard
