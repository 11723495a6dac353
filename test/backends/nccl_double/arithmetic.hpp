#pragma once

#include <nccl.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "core/rounding.hpp"

namespace goldshard::nccl_double {

/// Calls `visit` with a value of the C++ type behind `type`.
template <class Visit>
auto visit_type(ncclDataType_t type, Visit visit) {
  if (type == ncclFloat16) return visit(Half{});
  if (type == ncclBfloat16) return visit(BFloat16{});
  if (type == ncclFloat32) return visit(float{});
  if (type == ncclFloat64) return visit(double{});
  if (type == ncclInt8) return visit(std::int8_t{});
  if (type == ncclInt32) return visit(std::int32_t{});
  if (type == ncclUint32) return visit(std::uint32_t{});
  if (type == ncclInt64) return visit(std::int64_t{});
  if (type == ncclUint64) return visit(std::uint64_t{});
  return visit(std::uint8_t{});
}

inline std::size_t size_of_type(ncclDataType_t type) {
  return visit_type(type, [](auto value) { return sizeof(value); });
}

template <class T>
T apply(ncclRedOp_t op, T a, T b) {
  if (op == ncclMin) return std::min(a, b);
  if (op == ncclMax) return std::max(a, b);
  return static_cast<T>(op == ncclProd ? a * b : a + b);
}

/// As NCCL's ring does it: every hop rounds, and an average scales each input first.
template <class T>
T reduce_element(const std::vector<const std::byte*>& inputs, std::size_t index, ncclRedOp_t op) {
  const auto ranks = static_cast<int>(inputs.size());
  T total{};
  for (int rank = 0; rank < ranks; ++rank) {
    T x;
    std::memcpy(&x, inputs[rank] + index * sizeof(T), sizeof(T));
    if constexpr (std::is_integral_v<T>) {
      total = rank == 0 ? x : apply(op, total, x);
      if (op == ncclAvg && rank == ranks - 1) total = static_cast<T>(total / ranks);
    } else {
      if (op == ncclAvg) x = round_to<T>(widen(x) * widen(round_to<T>(1.0 / ranks)));
      total = rank == 0 ? x : round_to<T>(apply(op, widen(total), widen(x)));
    }
  }
  return total;
}

}  // namespace goldshard::nccl_double
