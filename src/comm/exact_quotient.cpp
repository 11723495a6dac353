#include <algorithm>
#include <array>
#include <bit>

#include <goldshard/core/error.hpp>
#include <goldshard/tensor/sum.hpp>

#include "comm/combine.hpp"
#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "tensor/estimates.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

constexpr std::int64_t block_size = 512;

// Sums are taken in f64, which has 29 bits to spare, so nearly all are exact. Both functions below
// fill `totals`, and differ in how they find out.
using Block = std::array<double, block_size>;

// The quick way. It succeeds on a full block whose non-zero terms are so close in size that the
// lowest bit of the smallest and the highest of any total lie within 53 bits.
template <class T>
bool add_if_surely_exact(const std::vector<const T*>& parts, Range block, Block& totals) {
  if (block.size() != block_size) return false;
  std::uint32_t largest = 0;
  std::uint32_t below_smallest = ~0U;  // Taking one off turns a zero into the largest number.
  const auto note = [&](T x) {
    const std::uint32_t magnitude = bits_of(widen(x)) & 0x7fffffffU;
    largest = std::max(largest, magnitude);
    below_smallest = std::min(below_smallest, magnitude - 1);
    return static_cast<double>(widen(x));
  };
  const auto row = [&](std::size_t part) { return parts[part] + block.begin; };
  // Two parts at a time, which spares passes over the totals.
  std::size_t part = 2 - parts.size() % 2;
  const T* a = row(0);
  const T* b = row(part - 1);
  if (part == 1) {
    for (std::int64_t i = 0; i < block_size; ++i) totals[i] = note(a[i]);
  } else {
    for (std::int64_t i = 0; i < block_size; ++i) totals[i] = note(a[i]) + note(b[i]);
  }
  for (; part < parts.size(); part += 2) {
    a = row(part);
    b = row(part + 1);
    for (std::int64_t i = 0; i < block_size; ++i) totals[i] += note(a[i]) + note(b[i]);
  }
  const int spread = static_cast<int>(largest >> 23) - static_cast<int>(below_smallest >> 23);
  return spread + 24 + static_cast<int>(std::bit_width(parts.size() - 1)) <= 53;
}

// The careful way, with Knuth's TwoSum. Returns the indices of the totals that are not exact.
template <class T>
std::vector<std::int64_t> add_and_find_inexact(const std::vector<const T*>& parts, Range block,
                                               Block& totals) {
  const std::int64_t count = block.size();
  Block lost;
  for (std::int64_t i = 0; i < count; ++i) {
    totals[i] = widen(parts[0][block.begin + i]);
    lost[i] = 0;
  }
  for (std::size_t part = 1; part < parts.size(); ++part) {
    const T* next = parts[part] + block.begin;
    for (std::int64_t i = 0; i < count; ++i) {
      lost[i] += std::abs(add_and_lose(totals[i], widen(next[i])));
    }
  }
  std::vector<std::int64_t> inexact;
  for (std::int64_t i = 0; i < count; ++i) {
    // Not for NaN: a non-finite total is already right.
    if (lost[i] > 0) inexact.push_back(block.begin + i);
  }
  return inexact;
}

// Redoes the elements at `indices` with a `Sum`. None is a sum of zeros, so no -0 is lost.
template <class T>
void settle(const std::vector<const T*>& parts, const std::vector<std::int64_t>& indices,
            int divisor, const Fresh<T>& result) {
  const DType dtype = result.tensor.dtype();
  const Fresh<T> terms = allocate<T>({std::ssize(parts), std::ssize(indices)}, dtype);
  T* term = terms.data;
  for (const T* part : parts) {
    for (const std::int64_t index : indices) *term++ = part[index];
  }
  const Tensor exact = contiguous(Sum::over(terms.tensor, {0}).round(dtype, {.divisor = divisor}));
  for (std::size_t i = 0; i < indices.size(); ++i) result.data[indices[i]] = data_of<T>(exact)[i];
}

// Dividing an exact total rounds twice, but harmlessly: the divisor times a halfway point of T is
// an f64, so a total that differs from it gives a quotient more than half an f64 ulp away.
template <class T>
void divide_block(const std::vector<const T*>& parts, Range block, int divisor,
                  const Fresh<T>& result) {
  Block totals;
  std::vector<std::int64_t> inexact;
  if (!add_if_surely_exact(parts, block, totals)) {
    inexact = add_and_find_inexact(parts, block, totals);
  }
  const std::int64_t count = block.size();
  if (divisor != 1) {
    for (std::int64_t i = 0; i < count; ++i) totals[i] /= divisor;
  }
  T* out = result.data + block.begin;
  for (std::int64_t i = 0; i < count; ++i) out[i] = round_to<T>(totals[i]);
  if (!inexact.empty()) settle(parts, inexact, divisor, result);
}

template <class T>
Tensor exact_quotient_as(const std::vector<Tensor>& packed, int divisor) {
  std::vector<const T*> parts;
  parts.reserve(packed.size());
  for (const Tensor& part : packed) parts.push_back(data_of<T>(part));
  const Fresh<T> result = allocate<T>(packed[0].shape(), packed[0].dtype());
  parallel_for(result.tensor.numel(), elementwise_grain, [&](Range range) {
    for (std::int64_t begin = range.begin; begin < range.end; begin += block_size) {
      divide_block(parts, {begin, std::min(begin + block_size, range.end)}, divisor, result);
    }
  });
  return result.tensor;
}

}  // namespace

Tensor exact_quotient(std::vector<Tensor> parts, int divisor) {
  for (Tensor& part : parts) part = contiguous(part);
  return visit_float(parts[0].dtype(), [&]<class T>(T) -> Tensor {
    if constexpr (sizeof(T) <= 4) return exact_quotient_as<T>(parts, divisor);
    throw Error("f64 has no exact sums");
  });
}

}  // namespace goldshard
