#pragma once

#include <cstdint>

#include <goldshard/autodiff/variable.hpp>
#include <goldshard/comm/group.hpp>

namespace goldshard {

/// How attention's heads lie on the ranks of a group.
///
/// Query heads are balanced. A key and value head has one owner, the rank of its first query head,
/// and other ranks borrow its activations. Replicating its weights instead would round its
/// gradient once on each rank.
class HeadSplit {
 public:
  HeadSplit(std::int64_t query_heads, std::int64_t kv_heads, Group group);

  [[nodiscard]] Range query_heads() const { return query_heads_; }
  /// The heads whose weights this rank holds, which may be none.
  [[nodiscard]] Range owned_kv_heads() const;
  /// The heads that its query heads attend with.
  [[nodiscard]] Range used_kv_heads() const;

  /// From the owned keys or values [B, S, owned, D] to one head for each of this rank's query
  /// heads. Collective if any head is shared between ranks.
  [[nodiscard]] Variable for_each_query_head(const Variable& owned) const;

 private:
  Group group_;
  Range query_heads_;
  std::int64_t queries_per_kv_head_ = 1;
  bool shared_ = false;
};

}  // namespace goldshard
