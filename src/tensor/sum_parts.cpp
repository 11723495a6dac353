#include "tensor/sum_parts.hpp"

#include <algorithm>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "tensor/fold.hpp"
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

Sum SumParts::keeping_underflow(const Sum& sum) {
  if (!sum.rounded_ || sum.rounded_->dtype() == DType::f64) return sum;
  const Tensor x = cast(*sum.rounded_, DType::f32);
  const Tensor is_zero = equal(x, 0);
  if (!any(is_zero)) return sum;
  const Tensor is_lost = logical_and(is_zero, less(1 / x, 0));
  if (!any(is_lost)) return sum;
  const Tensor tiny = full(x.shape(), 0x1p-100);
  return sum + Sum::product(select(is_lost, -tiny, 0), tiny);
}

bool SumParts::is_heavy(const Sum& sum, double share) {
  constexpr std::int64_t of_a_term = 512;
  constexpr std::int64_t too_little_to_matter = 1 << 14;
  std::int64_t bytes = 0;
  for (const Sum::Entry& entry : sum.entries_) bytes += of_a_term + entry.term->traits().bytes;
  return static_cast<double>(bytes - too_little_to_matter) >
         share * static_cast<double>(folded_bytes * numel(sum.shape_));
}

Tensor SumParts::planes(const Sum& sum) {
  if (sum.rounded_) return unsqueeze(*sum.rounded_, 0);
  Terms counted = sum.terms_that_count();
  return counted.empty() ? unsqueeze(zeros(sum.shape_), 0)
                         : folded_planes(std::move(counted), sum.shape_);
}

Sum SumParts::from_planes(const Tensor& planes) {
  const Shape shape = without_axis(planes.shape(), 0);
  return planes.size(0) == 1 ? Sum::rounded(reshape(planes, shape))
                             : Sum(shape, term_of_planes(planes));
}

// Only terms that lie on the same groups can become one.
Sum Sum::folded() const {
  if (rounded_) return *this;
  Sum sum = zero(shape_);
  sum.groups_ = groups_;
  for (std::vector<Entry> left = entries_; !left.empty();) {
    const std::vector<GroupRef> groups = left.front().partial_over;
    Terms terms;
    std::erase_if(left, [&](const Entry& entry) {
      const bool is_alike = entry.partial_over.size() == groups.size() &&
                            std::all_of(groups.begin(), groups.end(), [&](const GroupRef& group) {
                              return contains(entry.partial_over, group);
                            });
      if (is_alike) terms.push_back(entry.term);
      return is_alike;
    });
    sum.entries_.push_back({folded_term(std::move(terms), shape_), groups});
  }
  return sum;
}

}  // namespace goldshard
