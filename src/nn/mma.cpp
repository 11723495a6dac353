#include <goldshard/nn/mma.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"
#include "nn/tensor_core.hpp"
#include "tensor/map.hpp"

namespace goldshard {
namespace {

// The hardware ignores the low 13 bits of an f32.
Tensor as_tf32(const Tensor& x) {
  return map<float>(x, DType::f32, [](float value) {
    return std::bit_cast<float>(bits_of(canonical(value)) & ~0x1fffU);
  });
}

// An instruction takes 32 products, as two of f16 would: first those with k mod 4 < 2, and then the
// others. They start from zero, and c is added last, with ordinary rounding.
Tensor emulated_in_f16(const TensorCore& core, const Tensor& a, const Tensor& b, Tensor c) {
  for (std::int64_t first = 0; first < a.size(-1); first += 32) {
    Tensor part = zeros(c.shape(), c.dtype());
    for (const std::int64_t half : {0, 1}) {
      std::vector<std::int64_t> steps;
      for (std::int64_t k = first; k < std::min(first + 32, a.size(-1)); ++k) {
        if (k % 4 / 2 == half) steps.push_back(k);
      }
      const Tensor ks = Tensor::from_vector({std::ssize(steps)}, steps);
      part = tensor_core_product(core, cast(take(a, -1, ks), DType::f16),
                                 cast(take(b, -2, ks), DType::f16), part);
    }
    c = c + part;
  }
  return c;
}

}  // namespace

std::string to_string(Hardware hardware) {
  constexpr std::array names{"v100", "a100", "ada", "h100", "b200"};
  return names.at(static_cast<std::size_t>(hardware));
}

Tensor mma(const Tensor& a, const Tensor& b, Hardware hardware, const MmaOptions& options) {
  if (a.ndim() < 2 || b.ndim() < 2 || a.size(-1) != b.size(-2) ||
      (b.ndim() > 2 && without_axis(a.shape(), -2) != without_axis(b.shape(), -1))) {
    refuse("mma: needs [..., M, K] and [K, N] or [..., K, N], not ", describe(a), " and ",
           describe(b));
  }
  if (a.dtype() != b.dtype())
    refuse("mma: no measurement mixes operands, as ", describe(a), " and ", describe(b), " do");
  const TensorCore& core = tensor_core(hardware, a.dtype(), options.dtype);
  const Shape shape = with_size(a.shape(), -1, b.size(-1));
  const Tensor start = options.c.value_or(zeros(shape));
  if (start.shape() != shape || !is_float(start.dtype()))
    refuse("mma: c must be floats ", shape, ", not ", describe(start));

  const Tensor c = cast(start, options.dtype);
  if (core.is_emulated) return emulated_in_f16(core, a, b, c);
  return a.dtype() == DType::f32 ? tensor_core_product(core, as_tf32(a), as_tf32(b), c)
                                 : tensor_core_product(core, a, b, c);
}

}  // namespace goldshard
