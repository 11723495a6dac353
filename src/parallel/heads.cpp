#include <goldshard/parallel/heads.hpp>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"

namespace goldshard {

HeadSplit::HeadSplit(std::int64_t query_heads, std::int64_t kv_heads, Group group)
    : group_(std::move(group)) {
  if (kv_heads < 1 || query_heads < kv_heads || query_heads % kv_heads != 0) {
    refuse("HeadSplit: ", query_heads, " query heads cannot share ", kv_heads,
           " key and value heads equally");
  }
  const auto sizes = balanced_sizes(query_heads, group_.size());
  query_heads_ = range_of(sizes, group_.rank());
  queries_per_kv_head_ = query_heads / kv_heads;
  for (const std::int64_t size : sizes) shared_ = shared_ || size % queries_per_kv_head_ != 0;
}

Range HeadSplit::owned_kv_heads() const {
  return {ceil_div(query_heads_.begin, queries_per_kv_head_),
          ceil_div(query_heads_.end, queries_per_kv_head_)};
}

Range HeadSplit::used_kv_heads() const {
  return {query_heads_.begin / queries_per_kv_head_, owned_kv_heads().end};
}

Variable HeadSplit::for_each_query_head(const Variable& owned) const {
  if (owned.value().ndim() != 4 || owned.shape()[2] != owned_kv_heads().size()) {
    refuse("HeadSplit: this rank owns ", owned_kv_heads().size(),
           " key and value heads, but was given ", describe(owned.value()));
  }
  if (queries_per_kv_head_ == 1) return owned;
  const Tensor wanted = arange(query_heads_) / static_cast<double>(queries_per_kv_head_);
  if (!shared_) return take(owned, 2, wanted - static_cast<double>(owned_kv_heads().begin));
  return take(copy_to_region(gather_from_region(owned, group_, 2), group_, EqualTerms::add), 2,
              wanted);
}

}  // namespace goldshard
