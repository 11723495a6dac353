#include <goldshard/tensor/reductions.hpp>

#include <algorithm>
#include <functional>
#include <limits>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "core/text.hpp"
#include "tensor/extremes.hpp"
#include "tensor/reader.hpp"
#include "tensor/strided.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

// For an `op` whose result does not depend on order. Starts from the scalar `identity`.
template <class T, class Op>
Tensor fold(const Tensor& x, int axis, const Tensor& identity, Op op) {
  const AroundAxis parts = around_axis(x.shape(), axis);
  const auto out = allocate<T>(without_axis(x.shape(), axis));
  const T start = identity.to_vector<T>()[0];
  const Reader reader(x);
  // Along the last axis, neighbouring elements fold into separate lanes, which vectorizes.
  const std::int64_t lanes = parts.inner == 1 ? 64 : parts.inner;
  const std::int64_t slab = parts.size * parts.inner;
  parallel_for(parts.outer, 1 + elementwise_grain / (slab + 1), [&](Range range) {
    std::vector<T> totals;
    Chunk<T> scratch;
    for (std::int64_t outer = range.begin; outer < range.end; ++outer) {
      totals.assign(std::clamp(slab, parts.inner, lanes), start);
      for (std::int64_t first = outer * slab; first < (outer + 1) * slab; first += lanes) {
        for_each_chunk({first, std::min(first + lanes, (outer + 1) * slab)}, [&](Range chunk) {
          const T* values = reader.read(chunk, scratch);
          T* into = totals.data() + (chunk.begin - first);
          for (std::int64_t i = 0; i < chunk.size(); ++i) into[i] = op(into[i], values[i]);
        });
      }
      for (std::int64_t i = parts.inner; i < std::ssize(totals); ++i)
        totals[0] = op(totals[0], totals[i]);
      std::copy_n(totals.begin(), parts.inner, out.data + outer * parts.inner);
    }
  });
  return cast(out.tensor, x.dtype());
}

Tensor lowest(DType dtype) {
  if (is_float(dtype)) return full({}, -std::numeric_limits<double>::infinity(), DType::f64);
  // The top bit alone is the lowest value of a signed type, and lies above 0 in an unsigned one.
  const std::uint64_t top_bit = std::uint64_t{1} << (8 * size_of(dtype) - 1);
  return minimum(cast(Tensor::from_vector({}, std::vector{top_bit}), dtype), 0);
}

Tensor highest(DType dtype) {
  return is_float(dtype) ? -lowest(dtype) : lowest(dtype) - 1;
}

template <class Op>
Tensor extreme(std::string_view name, const Tensor& x, int axis, const Tensor& identity, Op op) {
  axis = checked_axis(name, x.shape(), axis);
  return visit_computed(x.dtype(), [&]<class T>(T) { return fold<T>(x, axis, identity, op); });
}

Tensor flattened(const Tensor& x) {
  return reshape(x, {x.numel()});
}

bool holds(std::string_view op, const Tensor& x, bool value) {
  if (x.dtype() != DType::boolean) refuse(op, ": needs a boolean tensor, not ", describe(x));
  const Tensor flags = contiguous(x);
  const auto* begin = data_of<std::uint8_t>(flags);
  // A whole chunk is looked at, which vectorizes.
  for (std::int64_t first = 0; first < x.numel(); first += chunk_size) {
    std::uint8_t found = 0;
    for (std::int64_t i = first, end = std::min(first + chunk_size, x.numel()); i < end; ++i)
      found |= (begin[i] != 0) == value ? 1 : 0;
    if (found != 0) return true;
  }
  return false;
}

}  // namespace

Tensor sum(const Tensor& x, int axis) {
  axis = checked_axis("sum", x.shape(), axis);
  if (is_float(x.dtype())) return Sum::over(x, {axis}).round(x.dtype());
  if (x.dtype() == DType::boolean) return sum(cast(x, DType::i64), axis);
  return fold<std::uint64_t>(x, axis, zeros({}, DType::u64), std::plus{});
}

Tensor mean(const Tensor& x, int axis) {
  axis = checked_axis("mean", x.shape(), axis);
  const std::int64_t count = x.size(axis);
  if (count == 0) refuse("mean: axis ", axis, " of ", describe(x), " is empty");
  if (is_float(x.dtype())) return Sum::over(x, {axis}).round(x.dtype(), {.divisor = count});
  if (x.dtype() == DType::boolean) refuse("mean: cast ", describe(x), " to a float type first");
  const DType wide = x.dtype() == DType::u64 ? DType::u64 : DType::i64;
  return cast(cast(sum(x, axis), wide) / static_cast<double>(count), x.dtype());
}

Tensor sum(const Tensor& x) {
  return sum(flattened(x), 0);
}
Tensor mean(const Tensor& x) {
  return mean(flattened(x), 0);
}

Tensor max(const Tensor& x, int axis) {
  return extreme("max", x, axis, lowest(x.dtype()), Maximum{});
}
Tensor min(const Tensor& x, int axis) {
  return extreme("min", x, axis, highest(x.dtype()), Minimum{});
}

Tensor argmax(const Tensor& x, int axis) {
  axis = checked_axis("argmax", x.shape(), axis);
  const std::int64_t count = x.size(axis);
  if (count == 0) refuse("argmax: axis ", axis, " of ", describe(x), " is empty");
  const Tensor is_max = logical_or(equal(x, unsqueeze(max(x, axis), axis)), not_equal(x, x));
  const Tensor positions = reshape(arange(count), with_size(Shape(x.ndim(), 1), axis, count));
  return min(select(is_max, positions, static_cast<double>(count)), axis);
}

bool all(const Tensor& x) {
  return !holds("all", x, false);
}
bool any(const Tensor& x) {
  return holds("any", x, true);
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  require_same_dtype("matmul", a, b);
  return Sum::matmul(a, b).round(a.dtype());
}

}  // namespace goldshard
