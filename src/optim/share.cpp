#include "optim/share.hpp"

#include <algorithm>
#include <span>

#include <goldshard/tensor/views.hpp>

namespace goldshard {
namespace {

// Whether a rank of `stages` comes before this one in `sharers`.
bool follows_another_stage(const GroupRef& sharers, const Group& stages) {
  const auto earlier = std::span(sharers.members()).first(sharers.rank());
  return stages.size() > 1 &&
         std::find_first_of(earlier.begin(), earlier.end(), stages.members().begin(),
                            stages.members().end()) != earlier.end();
}

}  // namespace

Tensor Share::reduce(const Sum& terms) const {
  return terms.partial_over(data_).round(dtype(), {.tag = parameter_.name()});
}

Sum Share::squares(const Tensor& gradient, const ParallelGroups& groups) const {
  const Tensor flat = reshape(gradient, {gradient.numel()});
  Sum sum = Sum::product(flat, flat, {0});
  // A weight that is tied across pipeline stages counts on the first.
  for (const GroupRef& group : parameter_.options().summed_over) {
    if (follows_another_stage(group, groups.pipeline)) sum = Sum::zero({});
  }
  // The two groups of an expert overlap that of the other weights, so it is added over that.
  const bool has_two_groups = is_expert(parameter_, groups);
  if (has_two_groups && !is_part() && data_.rank() != 0) sum = Sum::zero({});
  for (const GroupRef& group : parameter_.options().split_over) {
    if (!contains({groups.expert}, group)) sum = sum.partial_over(group);
  }
  return has_two_groups || is_part() ? sum.partial_over(groups.data) : sum;
}

}  // namespace goldshard
