#include "comm/combine.hpp"

#include <array>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

constexpr std::int64_t block_size = 512;

bool is_exactly_summed(DType dtype) {
  return is_float(dtype) && dtype != DType::f64;
}

// Adds a block of at most `block_size` elements in f64, which has 29 bits to spare, so that nearly
// every sum is exact. Knuth's TwoSum finds the others, whose indices are returned.
//
// Dividing an exact total rounds twice, but harmlessly: divisor times a halfway point of T is an
// f64, so a total that differs from it gives a quotient more than half an f64 ulp away.
template <class T>
std::vector<std::int64_t> add_block(const std::vector<Tensor>& parts, Range block, double divisor,
                                    T* out) {
  const std::int64_t count = block.size();
  std::array<double, block_size> total;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::array<double, block_size> lost;   // NOLINT(cppcoreguidelines-pro-type-member-init)
  const T* first = data_of<T>(parts[0]) + block.begin;
  for (std::int64_t i = 0; i < count; ++i) {
    total[i] = widen(first[i]);
    lost[i] = 0;
  }
  for (std::size_t part = 1; part < parts.size(); ++part) {
    const T* next = data_of<T>(parts[part]) + block.begin;
    for (std::int64_t i = 0; i < count; ++i) {
      const double term = widen(next[i]);
      const double sum = total[i] + term;
      const double taken = sum - total[i];
      lost[i] += std::abs((total[i] - (sum - taken)) + (term - taken));
      total[i] = sum;
    }
  }
  if (divisor != 1) {
    for (std::int64_t i = 0; i < count; ++i) total[i] /= divisor;
  }
  std::int64_t inexact_count = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    out[block.begin + i] = round_to<T>(total[i]);
    inexact_count += lost[i] > 0 ? 1 : 0;  // Not for NaN: a non-finite total is already right.
  }
  std::vector<std::int64_t> inexact;
  for (std::int64_t i = 0; std::ssize(inexact) < inexact_count; ++i) {
    if (lost[i] > 0) inexact.push_back(block.begin + i);
  }
  return inexact;
}

// Redoes the elements at `indices` with a `Sum`. None is a sum of zeros, so no -0 is lost.
template <class T>
void settle(const std::vector<Tensor>& parts, const std::vector<std::int64_t>& indices, int divisor,
            T* out) {
  const std::int64_t count = std::ssize(indices);
  const Fresh<T> terms = allocate<T>({std::ssize(parts), count}, parts[0].dtype());
  T* term = terms.data;
  for (const Tensor& part : parts) {
    for (const std::int64_t index : indices) *term++ = data_of<T>(part)[index];
  }
  const Tensor exact =
      contiguous(Sum::over(terms.tensor, {0}).round(parts[0].dtype(), {.divisor = divisor}));
  for (std::int64_t i = 0; i < count; ++i) out[indices[i]] = data_of<T>(exact)[i];
}

// The sum of `parts` over `divisor`, rounded once, with IEEE's sign of zero.
Tensor exact_quotient(std::vector<Tensor> parts, int divisor) {
  for (Tensor& part : parts) part = contiguous(part);
  return visit_float(parts[0].dtype(), [&]<class T>(T) {
    const Fresh<T> result = allocate<T>(parts[0].shape(), parts[0].dtype());
    parallel_for(result.tensor.numel(), elementwise_grain, [&](Range range) {
      for (std::int64_t begin = range.begin; begin < range.end; begin += block_size) {
        const Range block{begin, std::min(begin + block_size, range.end)};
        const std::vector<std::int64_t> inexact = add_block(parts, block, divisor, result.data);
        if (!inexact.empty()) settle(parts, inexact, divisor, result.data);
      }
    });
    return result.tensor;
  });
}

Tensor fold(const std::vector<Tensor>& parts, ReduceOp op, DType dtype) {
  Tensor total = cast(parts[0], dtype);
  for (std::size_t i = 1; i < parts.size(); ++i) total = combine(total, cast(parts[i], dtype), op);
  return conclude(total, op, static_cast<int>(parts.size()));
}

}  // namespace

std::string to_string(ReduceOp op) {
  constexpr std::array names{"sum", "avg", "min", "max", "prod"};
  return names.at(static_cast<std::size_t>(op));
}

Tensor combine(const Tensor& a, const Tensor& b, ReduceOp op) {
  if (a.dtype() == DType::boolean) {
    return op == ReduceOp::min || op == ReduceOp::prod ? logical_and(a, b) : logical_or(a, b);
  }
  if (op == ReduceOp::min) return minimum(a, b);
  if (op == ReduceOp::max) return maximum(a, b);
  return op == ReduceOp::prod ? a * b : a + b;
}

Tensor conclude(const Tensor& total, ReduceOp op, int ranks) {
  if (op != ReduceOp::avg || ranks == 1) return total;
  const DType dtype = total.dtype();
  if (is_exactly_summed(dtype)) return exact_quotient({total}, ranks);
  // The number of ranks may not fit a narrow integer type.
  return size_of(dtype) == 8 ? total / ranks : cast(cast(total, DType::i64) / ranks, dtype);
}

Tensor combine_exactly(const std::vector<Tensor>& parts, ReduceOp op) {
  const int count = static_cast<int>(parts.size());
  const DType dtype = parts[0].dtype();
  const bool rounds_twice =
      (op == ReduceOp::sum && count > 2) || (op == ReduceOp::avg && count > 1);
  if (!rounds_twice || !is_exactly_summed(dtype)) return fold(parts, op, dtype);
  return exact_quotient(parts, op == ReduceOp::avg ? count : 1);
}

Tensor combine_in_f32(const std::vector<Tensor>& parts, ReduceOp op) {
  const DType dtype = parts[0].dtype();
  return cast(fold(parts, op, is_exactly_summed(dtype) ? DType::f32 : dtype), dtype);
}

}  // namespace goldshard
