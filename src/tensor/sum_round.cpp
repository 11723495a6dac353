// Rounding a sum: which terms count on this rank, and who adds them.

#include <algorithm>
#include <numeric>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "tensor/group_set.hpp"
#include "tensor/round_across.hpp"
#include "tensor/rounder.hpp"

namespace goldshard {
namespace {

// Adding over one group after another counts each rank once only if the groups cross at this rank.
void require_crossing(const std::vector<GroupRef>& groups) {
  for (auto a = groups.begin(); a != groups.end(); ++a) {
    for (auto b = groups.begin(); b != a; ++b) {
      if (const Shape shared = shared_members(*a, *b); shared.size() > 1) {
        refuse("Sum: it is partial over two groups that share the world ranks ", shared,
               "; the groups of one sum must cross like the axes of a mesh");
      }
    }
  }
}

Tensor round_locally(Terms terms, const Shape& shape, DType dtype, const RoundOptions& options) {
  if (numel(shape) == 0) return zeros(shape, dtype);
  const std::int64_t columns = columns_of(shape);
  Rounder rounder(std::move(terms), columns, {{0, numel(shape) / columns}, {0, columns}}, dtype,
                  options);
  rounder.run_locally();
  return reshape(rounder.result(), shape);
}

// What real systems do, for contrast: round here, then add the rounded shares.
Tensor round_then_add(Terms terms, const std::vector<GroupRef>& groups, SumCall call,
                      const RoundOptions& options) {
  Tensor total = round_locally(std::move(terms), call.shape, call.dtype, {});
  for (const GroupRef& group : groups) {
    total = Reducer::of(group).add_rounded(call, total);
    call = {.shape = total.shape(), .dtype = call.dtype, .tag = call.tag};
  }
  if (options.divisor != 1) total = total / static_cast<double>(options.divisor);
  return options.square_root ? sqrt(total) : total;
}

}  // namespace

Terms Sum::terms_that_count() const {
  Terms terms;
  for (const Entry& entry : entries_) {
    const bool counts = std::all_of(groups_.begin(), groups_.end(), [&](const GroupRef& group) {
      return group.rank() == 0 || contains(entry.partial_over, group);
    });
    if (counts) terms.push_back(entry.term);
  }
  return terms;
}

Tensor Sum::evaluate(SumCall call, const std::vector<GroupRef>& groups,
                     const RoundOptions& options) const {
  if (!is_float(call.dtype)) refuse("Sum: can only round to a float type, not ", call.dtype);
  if (options.divisor < 1) refuse("Sum: the divisor must be positive, not ", options.divisor);
  if (rounded_ && options.divisor == 1 && !options.square_root) return cast(*rounded_, call.dtype);
  require_crossing(groups);

  for (const Entry& entry : entries_) {
    if (entry.term->traits().is_f64 && call.dtype != DType::f64)
      refuse("Sum: f64 operands can only be summed to f64, not ", call.dtype);
  }
  Terms terms = terms_that_count();
  if (groups.empty()) return round_locally(std::move(terms), shape_, call.dtype, options);

  call.tag = options.tag;
  if (options.divisor != 1) call.tag += text(" divided by ", options.divisor);
  if (options.square_root) call.tag += " under a root";
  const bool exact = std::all_of(groups.begin(), groups.end(), [](const GroupRef& group) {
    return Reducer::of(group).is_exact();
  });
  return exact ? round_across(std::move(terms), groups, call, options)
               : round_then_add(std::move(terms), groups, call, options);
}

Tensor Sum::round(DType dtype, const RoundOptions& options) const {
  return evaluate({.shape = shape_, .dtype = dtype}, groups_, options);
}

Tensor Sum::round_scattered(DType dtype, const GroupRef& group, int axis,
                            const std::vector<std::int64_t>& sizes,
                            const RoundOptions& options) const {
  axis = checked_axis("Sum::round_scattered", shape_, axis);
  if (std::ssize(sizes) != group.size() || *std::min_element(sizes.begin(), sizes.end()) < 0 ||
      std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}) != shape_[axis]) {
    refuse("Sum::round_scattered: sizes ", sizes, " do not split axis ", axis, " of ", shape_,
           " over ", group.size(), " ranks");
  }
  if (!contains(groups_, group)) {
    return goldshard::slice(round(dtype, options), axis, range_of(sizes, group.rank()));
  }
  std::vector<GroupRef> groups{group};
  for (const GroupRef& other : groups_) insert(groups, other);
  SumCall call{.shape = shape_, .dtype = dtype, .axis = axis, .sizes = sizes};
  if (axis == 0 || axis + 1 == std::ssize(shape_)) return evaluate(call, groups, options);

  const Sum swapped = transpose(0, axis);
  call.unswapped = {shape_, axis};
  call.shape = swapped.shape_;
  call.axis = 0;
  return clone(goldshard::transpose(swapped.evaluate(call, groups, options), 0, axis));
}

}  // namespace goldshard
