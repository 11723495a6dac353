#pragma once

#include <cstdint>

#include <goldshard/core/dtype.hpp>

// Kernels compute in four types: float, double, int64 and uint64. These functions carry arrays
// between those and the many types in which tensors are stored.
namespace goldshard {

/// Calls `visit` with a value of the type in which elements of `dtype` are computed.
///
/// Narrower floats are computed in float and rounded again. For + - * / and sqrt that is the same
/// as rounding once, because float has more than twice their precision.
template <class Visit>
decltype(auto) visit_computed(DType dtype, Visit&& visit) {
  if (dtype == DType::f64) return visit(double{});
  if (is_float(dtype)) return visit(float{});
  if (dtype == DType::u64) return visit(std::uint64_t{});
  return visit(std::int64_t{});
}

/// Widens stored elements. A float `T` takes float dtypes, and an integer `T` the others.
template <class T>
void load(const void* stored, DType dtype, T* values, std::int64_t count);

/// The way back: floats round once, and integers wrap.
template <class T>
void store(const T* values, void* stored, DType dtype, std::int64_t count);

}  // namespace goldshard
