#include "comm/combine.hpp"

#include <array>

#include <goldshard/tensor/elementwise.hpp>

namespace goldshard {
namespace {

bool is_exactly_summed(DType dtype) {
  return is_float(dtype) && dtype != DType::f64;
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
