#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include <goldshard/nn/loss.hpp>
#include <goldshard/tensor/sum.hpp>

// Lookup and cross-entropy on one shard of a vocabulary. The dense forms hold all of it.
namespace goldshard {

struct VocabularyShard {
  std::int64_t total;
  Range held;
};

/// `ids` as i64. Throws an InputError that names the first that is neither in range nor `allowed`.
[[nodiscard]] Tensor checked_ids(std::string_view what, const Tensor& ids, std::int64_t total,
                                 std::optional<std::int64_t> allowed = {});
/// The same for the indices of `total` experts.
[[nodiscard]] Tensor checked_experts(std::string_view what, const Tensor& ids, std::int64_t total);

/// The rows of `table` for the `ids` that this shard holds. The others get -0, which is the only
/// number that changes nothing when it is added.
[[nodiscard]] Variable look_up(const Variable& table, const Tensor& ids,
                               const VocabularyShard& shard,
                               std::optional<std::int64_t> padding_id);

/// How each token's statistics are combined with those of the other shards.
struct AcrossShards {
  std::function<Tensor(const Tensor&)> max = [](const Tensor& local) { return local; };
  std::function<Sum(const Sum&)> sum = [](const Sum& local) { return local; };
};

[[nodiscard]] Variable cross_entropy(const Variable& logits, const Tensor& labels,
                                     const VocabularyShard& shard, const AcrossShards& across,
                                     const CrossEntropyOptions& options);

}  // namespace goldshard
