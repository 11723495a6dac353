#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "train/digest.hpp"
#include "train/trace.hpp"

namespace goldshard {

/// The earliest element, in the dense run's order, whose bits differ.
struct FirstDifference {
  /// Counted from 1.
  std::int64_t step = 0;
  std::string tensor = {};
  int rank = 0;
  /// Set if the tensor could not be compared at all. Then the fields below say nothing.
  std::string problem = {};
  /// In the global tensor.
  Shape index = {};
  DType dtype = DType::f32;
  double dense = 0;
  double sharded = 0;
  std::uint64_t ulps = 0;
};

/// Holds a sharded run to a dense one, a step at a time.
class TraceComparison {
 public:
  /// Compares every rank's records with their places in `dense`. Collective over `world`, whose
  /// rank 0 alone needs `dense` and gets the outcome.
  void add_step(const Trace& dense, const Trace& mine, const Group& world);

  /// Totals over all steps. An element counts once, and differs if any rank's copy of it does.
  std::int64_t tensors = 0;
  std::int64_t elements = 0;
  std::int64_t differing = 0;
  std::optional<FirstDifference> first;
  Digest dense_digest;
  Digest sharded_digest;

 private:
  std::int64_t step_ = 0;
};

}  // namespace goldshard
