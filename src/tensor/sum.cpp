// Making sums and moving their terms. sum_round.cpp rounds them.

#include <goldshard/tensor/sum.hpp>

#include <algorithm>
#include <numeric>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "tensor/group_set.hpp"
#include "tensor/strided.hpp"
#include "tensor/term.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

// The shape of a times b.
Shape product_shape(const Tensor& a, const Tensor& b) {
  require_float("matmul", a);
  require_float("matmul", b);
  const auto batch = [](const Tensor& x) { return Shape(x.shape().begin(), x.shape().end() - 2); };
  if (a.ndim() < 1 || b.ndim() < 2 || a.size(-1) != b.size(-2) ||
      (b.ndim() > 2 && (a.ndim() != b.ndim() || batch(a) != batch(b)))) {
    refuse("matmul: cannot multiply ", describe(a), " by ", describe(b),
           "; the shapes must be [..., M, K], and [K, N] or [..., K, N]");
  }
  return with_size(a.shape(), -1, b.size(-1));
}

// Repeats the targets of one axis for each index of the axes before it.
std::vector<std::int64_t> repeated(const std::vector<std::int64_t>& targets, std::int64_t outer,
                                   std::int64_t size) {
  std::vector<std::int64_t> all;
  all.reserve(outer * targets.size());
  for (std::int64_t i = 0; i < outer; ++i) {
    for (const std::int64_t target : targets) all.push_back(target < 0 ? -1 : i * size + target);
  }
  return all;
}

}  // namespace

Sum::Sum(Shape shape, std::shared_ptr<const Term> term) : shape_(std::move(shape)) {
  if (numel(shape_) > 0 && term) entries_.push_back({std::move(term), {}});
}

Sum::Sum(const Tensor& x) : Sum(over(x, {})) {}

Sum Sum::zero(Shape shape) {
  return {std::move(shape), nullptr};
}

Sum Sum::rounded(const Tensor& x) {
  Sum sum(x);
  sum.rounded_ = x;
  return sum;
}

Sum Sum::over_axes(const std::vector<Tensor>& factors, std::vector<int> axes) {
  for (const Tensor& factor : factors) require_float("Sum", factor);
  Shape shape = factors[0].shape();
  for (int& axis : axes) axis = checked_axis("Sum", shape, axis);
  std::sort(axes.begin(), axes.end());
  if (const auto twice = std::adjacent_find(axes.begin(), axes.end()); twice != axes.end()) {
    refuse("Sum: axis ", *twice, " is listed twice");
  }
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) shape.erase(shape.begin() + *axis);
  return {std::move(shape), axes_term(factors, axes)};
}

Sum Sum::over(const Tensor& x, const std::vector<int>& axes) {
  return over_axes({x}, axes);
}

Sum Sum::product(const Tensor& a, const Tensor& b, const std::vector<int>& axes) {
  const Shape shape = broadcast_shapes("Sum::product", a.shape(), b.shape());
  return over_axes({broadcast_to(a, shape), broadcast_to(b, shape)}, axes);
}

Sum Sum::matmul(const Tensor& a, const Tensor& b) {
  Shape shape = product_shape(a, b);
  if (a.numel() == 0 || b.numel() == 0) return zero(std::move(shape));
  const Tensor rows = b.ndim() == 2 ? goldshard::reshape(a, {-1, a.size(-1)}) : a;
  return {std::move(shape), matmul_term(rows, b)};
}

Sum Sum::masked_matmul(const Tensor& a, const Tensor& b, const Tensor& present) {
  Shape shape = product_shape(a, b);
  if (a.ndim() != b.ndim() || present.dtype() != DType::boolean || present.ndim() < 2 ||
      present.size(-2) != a.size(-2) || present.size(-1) != a.size(-1) ||
      broadcast_shapes("masked_matmul", present.shape(), a.shape()) != a.shape()) {
    refuse("masked_matmul: ", describe(present), " is no mask for ", describe(a), " times ",
           describe(b));
  }
  // Times a finite number, a zero is as good as no term.
  if (!all(is_finite(b))) return {std::move(shape), masked_matmul_term(a, b, present)};
  return matmul(select(present, a, 0), b);
}

Sum& Sum::operator+=(const Sum& other) {
  if (other.shape_ != shape_) refuse("Sum: cannot add shapes ", shape_, " and ", other.shape_);
  if (&other == this) return *this += Sum(other);
  const bool blank = entries_.empty() && groups_.empty();
  rounded_ = blank ? other.rounded_ : std::nullopt;
  entries_.insert(entries_.end(), other.entries_.begin(), other.entries_.end());
  for (const GroupRef& group : other.groups_) insert(groups_, group);
  return *this;
}

Sum Sum::partial_over(const GroupRef& group) const {
  Sum sum = *this;
  if (group.size() == 1) return sum;
  sum.rounded_.reset();
  insert(sum.groups_, group);
  for (Entry& entry : sum.entries_) insert(entry.partial_over, group);
  return sum;
}

// Moves the i-th run of `run` elements to run number `targets[i]` of a sum of the given shape.
Sum Sum::moved(Shape shape, std::int64_t run, const std::vector<std::int64_t>& targets) const {
  Sum sum = zero(std::move(shape));
  sum.groups_ = groups_;
  if (numel(sum.shape_) == 0) return sum;
  for (const Entry& entry : entries_) {
    if (TermPtr term = moved_term(entry.term, run, targets, columns_of(sum.shape_)))
      sum.entries_.push_back({std::move(term), entry.partial_over});
  }
  return sum;
}

Sum Sum::reshape(const Shape& shape) const {
  if (numel(shape) != numel(shape_)) refuse("Sum: shape ", shape_, " cannot become ", shape);
  if (rounded_) return rounded(goldshard::reshape(*rounded_, shape));
  if (columns_of(shape) != columns_of(shape_)) return moved(shape, numel(shape), {0});
  Sum sum = *this;
  sum.shape_ = shape;
  return sum;
}

Sum Sum::transpose(int axis_a, int axis_b) const {
  axis_a = checked_axis("Sum::transpose", shape_, axis_a);
  axis_b = checked_axis("Sum::transpose", shape_, axis_b);
  if (axis_a == axis_b) return *this;
  if (axis_a > axis_b) std::swap(axis_a, axis_b);
  if (rounded_) return rounded(goldshard::transpose(*rounded_, axis_a, axis_b));

  Sum sum = *this;
  std::swap(sum.shape_[axis_a], sum.shape_[axis_b]);
  std::vector<std::int64_t> targets;
  for (Entry& entry : sum.entries_) {
    // (a b)ᵀ = bᵀ aᵀ, so a weight's gradient need not be moved element by element.
    if (TermPtr term =
            axis_a + 2 == std::ssize(shape_) ? entry.term->transposed(shape_[axis_a]) : nullptr) {
      entry.term = std::move(term);
      continue;
    }
    if (targets.empty()) {
      const Shape runs(sum.shape_.begin(), sum.shape_.begin() + axis_b + 1);
      const Tensor numbers = goldshard::reshape(arange(numel(runs)), runs);
      targets = goldshard::transpose(numbers, axis_a, axis_b).to_vector<std::int64_t>();
    }
    entry.term =
        moved_term(entry.term, around_axis(shape_, axis_b).inner, targets, sum.shape_.back());
  }
  return sum;
}

// Makes `axis` `size` long and moves index i to i + offset, dropping what falls outside.
Sum Sum::shifted(int axis, std::int64_t offset, std::int64_t size) const {
  const AroundAxis parts = around_axis(shape_, axis);
  if (offset == 0 && size == parts.size) return *this;
  const std::int64_t unit =
      std::gcd(std::gcd(offset, size), parts.size);  // Longer runs are faster.
  std::vector<std::int64_t> targets;
  for (std::int64_t to = offset; to < offset + parts.size; to += unit) {
    targets.push_back(to >= 0 && to < size ? to / unit : -1);
  }
  return moved(with_size(shape_, axis, size), unit * parts.inner,
               repeated(targets, parts.outer, size / unit));
}

Sum Sum::slice(int axis, Range range) const {
  axis = checked_axis("Sum::slice", shape_, axis);
  if (range.begin < 0 || range.end < range.begin || range.end > shape_[axis]) {
    refuse("Sum::slice: range ", range, " does not fit axis ", axis, " of ", shape_);
  }
  if (rounded_) return rounded(goldshard::slice(*rounded_, axis, range));
  return shifted(axis, -range.begin, range.size());
}

Sum Sum::pad(int axis, std::int64_t offset, std::int64_t size) const {
  axis = checked_axis("Sum::pad", shape_, axis);
  if (offset < 0 || offset + shape_[axis] > size) {
    refuse("Sum::pad: axis ", axis, " of ", shape_, " does not fit at ", offset, " in ", size);
  }
  // Views must merge, or a chain of them would keep a term for every way through it.
  const bool has_only_plain_terms =
      !entries_.empty() && std::none_of(entries_.begin(), entries_.end(),
                                        [](const Entry& entry) { return entry.term->is_view(); });
  if (!rounded_ && axis == 0 && shape_.size() > 1 && has_only_plain_terms && size > shape_[0]) {
    const std::int64_t rows = numel(shape_) / shape_[0] / shape_.back();  // For each index.
    Sum sum = *this;
    sum.shape_[0] = size;
    for (Entry& entry : sum.entries_)
      entry.term = placed_term(entry.term, {offset * rows, (offset + shape_[0]) * rows});
    return sum;
  }
  if (!rounded_) return shifted(axis, offset, size);
  const auto gap = [&](std::int64_t length) {
    return zeros(with_size(shape_, axis, length), rounded_->dtype());
  };
  return rounded(concatenate({gap(offset), *rounded_, gap(size - offset - shape_[axis])}, axis));
}

Sum Sum::scatter_add(int axis, const std::vector<std::int64_t>& targets, std::int64_t size) const {
  axis = checked_axis("Sum::scatter_add", shape_, axis);
  if (std::ssize(targets) != shape_[axis]) {
    refuse("Sum::scatter_add: ", targets.size(), " targets for axis ", axis, " of ", shape_);
  }
  for (const std::int64_t target : targets) {
    if (target >= size) refuse("Sum::scatter_add: target ", target, " is not below ", size);
  }
  const AroundAxis parts = around_axis(shape_, axis);
  return moved(with_size(shape_, axis, size), parts.inner, repeated(targets, parts.outer, size));
}

}  // namespace goldshard
