#include "tensor/sum_parts.hpp"

#include <algorithm>

#include "tensor/group_set.hpp"
#include "tensor/term.hpp"

namespace goldshard {

Terms SumParts::terms(const Sum& sum) {
  Terms all;
  for (const Sum::Entry& entry : sum.entries_) all.push_back(entry.term);
  return all;
}

std::optional<Tensor> SumParts::common_part(const Sum& sum, const GroupRef& group) {
  Sum common = Sum::zero(sum.shape_);
  DType dtype = DType::f32;
  for (const Sum::Entry& entry : sum.entries_) {
    if (contains(entry.partial_over, group)) continue;
    common.entries_.push_back({entry.term, {}});
    if (entry.term->traits().is_f64) dtype = DType::f64;
  }
  return common.entries_.empty() ? std::nullopt : std::optional(common.round(dtype));
}

void SumParts::fold_if_heavy(Sum& sum) {
  // Four times what a fold keeps, so that folding again and again costs little more than once.
  const std::int64_t limit = 96 * numel(sum.shape_) + (1 << 18);
  constexpr std::int64_t overhead = 512;
  std::int64_t bytes = 0;
  for (const Sum::Entry& entry : sum.entries_) bytes += overhead + entry.term->traits().bytes;
  if (bytes < limit) return;

  // Only terms that lie on the same groups can become one.
  std::vector<Sum::Entry> folded;
  for (std::vector<Sum::Entry> left = sum.entries_; !left.empty();) {
    const std::vector<GroupRef> groups = left.front().partial_over;
    Terms terms;
    std::erase_if(left, [&](const Sum::Entry& entry) {
      const bool is_alike = entry.partial_over.size() == groups.size() &&
                            std::all_of(groups.begin(), groups.end(), [&](const GroupRef& group) {
                              return contains(entry.partial_over, group);
                            });
      if (is_alike) terms.push_back(entry.term);
      return is_alike;
    });
    folded.push_back({folded_term(std::move(terms), sum.shape_), groups});
  }
  sum.entries_ = std::move(folded);
  sum.rounded_.reset();
}

}  // namespace goldshard
