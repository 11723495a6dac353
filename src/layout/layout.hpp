#pragma once

#include <string>

#include <goldshard/comm/group.hpp>
#include <goldshard/core/slice.hpp>
#include <goldshard/parallel/groups.hpp>

namespace goldshard {

/// In the order of `make_parallel_groups`: neighbouring ranks differ along the first.
enum class Axis { tensor, data, pipeline };

/// How the work is split. With exact reductions it changes no bit. By default, the dense run.
struct Layout {
  int tp = 1;
  int dp = 1;
  int pp = 1;
  bool sequence_parallel = false;
  int micro_batches = 1;
  bool zero = true;
  Reduction reduction = Reduction::exact;

  [[nodiscard]] int ranks() const { return tp * dp * pp; }
  [[nodiscard]] int size(Axis axis) const;
  /// A rank's coordinate.
  [[nodiscard]] int index(int rank, Axis axis) const;
  /// The rank that has `coordinate` on `axis`, and is otherwise where `rank` is.
  [[nodiscard]] int peer(int rank, Axis axis, int coordinate) const;
  /// A rank's balanced share of so many items.
  [[nodiscard]] Range share(int rank, Axis axis, std::int64_t items) const;
  /// The positions that a rank holds between blocks, of rows of this length.
  [[nodiscard]] Range positions(int rank, std::int64_t length) const;
  /// One micro-batch of a rank's `samples`.
  [[nodiscard]] Range micro_batch(Range samples, int number) const;
  /// Collective.
  [[nodiscard]] ParallelGroups groups(const Group& world) const;
};

/// As the command line would say it, without dashes or defaults: "tp 2, dp 2, zero 0".
[[nodiscard]] std::string to_string(const Layout& layout);

}  // namespace goldshard
