#include <goldshard/parallel/vocabulary.hpp>

#include <goldshard/parallel/regions.hpp>

#include "autodiff/record.hpp"
#include "core/text.hpp"
#include "nn/vocabulary.hpp"
#include "parallel/placement.hpp"

namespace goldshard {
namespace {

constexpr const char* embedding_layer = "VocabParallelEmbedding";

Embedding table_shard(const Embedding& dense, const Group& group, Split split) {
  const auto rows = shard_ranges(dense.weight().value().size(0), group, {.split = split},
                                 embedding_layer, "tokens");
  return Embedding(shard_of(dense.weight(), group, 0, rows), dense.padding_id());
}

}  // namespace

VocabParallelEmbedding::VocabParallelEmbedding(Group group, Embedding local,
                                               const VocabOptions& options)
    : group_(std::move(group)), local_(std::move(local)), options_(options) {
  require_tensor_split(embedding_layer, weight(), group_);
  if (weight().slice().ranges(0).size() != 1)
    refuse(embedding_layer, ": a rank's rows must be one range, not ", to_string(weight().slice()));
}

VocabParallelEmbedding::VocabParallelEmbedding(const Embedding& dense, const Group& group,
                                               const VocabOptions& options)
    : VocabParallelEmbedding(group, table_shard(dense, group, options.split), options) {}

VocabParallelEmbedding VocabParallelEmbedding::from_shards(Embedding local, const Group& group,
                                                           const VocabOptions& options) {
  require_cut(embedding_layer, local.weight(), 0, group, {.split = options.split});
  return {group, std::move(local), options};
}

Variable VocabParallelEmbedding::operator()(const Tensor& ids) const {
  const Slice& part = weight().slice();
  const Variable rows =
      look_up(weight(), ids, {part.global_shape()[0], part.ranges(0)[0]}, local_.padding_id());
  const std::optional<int> axis = options_.sequence_axis;
  Variable result =
      axis ? reduce_scatter_to_region(rows, group_, *axis, Split::balanced, options_.algorithm)
           : reduce_from_region(rows, group_, options_.algorithm);
  // Last, because the reduction says more about ids that differ in shape.
  require_same_ids("VocabParallelEmbedding: the ids", ids, group_);
  return result;
}

Variable vocab_parallel_cross_entropy(const Variable& logits, const Tensor& labels,
                                      const Group& group, const CrossEntropyOptions& options) {
  const auto sizes = sizes_on_ranks(logits.value().size(-1), group);
  require_same_ids("vocab_parallel_cross_entropy: the labels", labels, group);
  const AcrossShards across{.max =
                                [&](const Tensor& local) {
                                  return all_reduce(local, group,
                                                    {.op = ReduceOp::max, .tag = "largest logit"});
                                },
                            .sum = [&](const Sum& local) { return local.partial_over(group); }};
  const VocabularyShard shard{total_of(sizes), range_of(sizes, group.rank())};
  return crossed({group, Held::parts, Held::whole},
                 cross_entropy(logits, labels, shard, across, options));
}

}  // namespace goldshard
