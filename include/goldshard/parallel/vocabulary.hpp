#pragma once

#include <cstdint>
#include <optional>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/nn/layers.hpp>
#include <goldshard/nn/loss.hpp>
#include <goldshard/parallel/sharding.hpp>

namespace goldshard {

struct VocabOptions {
  /// How a dense table's rows are cut.
  Split split = Split::even;
  /// Of the reduction. Each sum has one real term, so all give the same bits.
  Algorithm algorithm = Algorithm::automatic;
  /// For sequence parallelism: return only this rank's balanced share of this axis.
  std::optional<int> sequence_axis = {};
};

/// Each rank holds a range of the table's rows and looks up the ids in it. An all-reduce then
/// gives every rank every row. All ranks must pass the same ids, or get a CommError.
class VocabParallelEmbedding {
 public:
  /// Keeps this rank's shard of `dense`.
  VocabParallelEmbedding(const Embedding& dense, const Group& group,
                         const VocabOptions& options = {});
  /// From a layer whose table is this rank's shard already.
  [[nodiscard]] static VocabParallelEmbedding from_shards(Embedding local, const Group& group,
                                                          const VocabOptions& options = {});

  [[nodiscard]] Variable operator()(const Tensor& ids) const;

  /// `ColumnParallelLinear::from_shards(Linear(weight()), group)` is an output layer tied to it.
  [[nodiscard]] const Parameter& weight() const { return local_.weight(); }
  [[nodiscard]] Parameters parameters() const { return local_.parameters(); }

 private:
  VocabParallelEmbedding(Group group, Embedding local, const VocabOptions& options);

  Group group_;
  Embedding local_;
  VocabOptions options_;
};

/// `cross_entropy` of logits whose last axis is split over `group` in rank order, without
/// gathering them. All ranks get the same losses, or a CommError if their labels differ.
[[nodiscard]] Variable vocab_parallel_cross_entropy(const Variable& logits, const Tensor& labels,
                                                    const Group& group,
                                                    const CrossEntropyOptions& options = {});

}  // namespace goldshard
