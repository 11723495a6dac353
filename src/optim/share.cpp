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
  return terms.partial_over(data_).round(parameter_.master().dtype(), {.tag = parameter_.name()});
}

Sum Share::squares(const Tensor& gradient, const Group& stages) const {
  const Tensor flat = reshape(gradient, {gradient.numel()});
  Sum sum = Sum::product(flat, flat, {0});
  // A weight that is tied across pipeline stages counts on the first.
  for (const GroupRef& group : parameter_.options().summed_over) {
    if (follows_another_stage(group, stages)) sum = Sum::zero({});
  }
  for (const GroupRef& group : parameter_.options().split_over) sum = sum.partial_over(group);
  return sum;
}

}  // namespace goldshard
