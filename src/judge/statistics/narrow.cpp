#include "judge/statistics/narrow.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "core/indexing.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"
#include "judge/diagnosis/causes.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard {
namespace {

Tensor without_low_bits(const Tensor& x, int bits, std::uint32_t added) {
  return arrays::pointwise(
      [=](double value) {
        const auto all = std::bit_cast<std::uint32_t>(static_cast<float>(value));
        return std::isfinite(value) ? std::bit_cast<float>((all + added) >> bits << bits) : value;
      },
      x);
}

}  // namespace

Tensor truncated(const Tensor& x, DType dtype) {
  if (dtype == DType::bf16) return without_low_bits(x, 16, 0);
  // f16's subnormals have fewer bits still.
  return arrays::pointwise([](double value) { return std::trunc(value * 0x1p24) * 0x1p-24; },
                           without_low_bits(x, 13, 0));
}

// TF32 has the digits of f16 and the range of f32.
std::vector<NarrowOperands> NarrowOperands::likely_for(DType inputs) {
  if (inputs != DType::f32) return {};
  return {{cause::tf32, "the operands are rounded to TF32",
           [](const Tensor& x) { return without_low_bits(x, 13, 1 << 12); }},
          {cause::tf32, "the operands are cut off to TF32",
           [](const Tensor& x) { return without_low_bits(x, 13, 0); }},
          {cause::narrow_operands, "the operands are rounded to bf16",
           [](const Tensor& x) { return cast(cast(x, DType::bf16), DType::f32); }}};
}

std::vector<NarrowAccumulator> NarrowAccumulator::likely_for(DType inputs) {
  std::vector<NarrowAccumulator> all;
  for (const std::int64_t block : {1, 8, 16, 32, 64, 128}) {
    if (size_of(inputs) == 2) all.push_back({inputs, block});
  }
  return all;
}

std::string NarrowAccumulator::claim(const std::string& terms) const {
  return text(terms, " are added up in ", dtype, ", ", block == 1 ? "one" : text(block),
              " at a time");
}

Tensor NarrowAccumulator::matmul(const Tensor& a, const Tensor& b) const {
  const Tensor left = arrays::floats(a, a.shape());
  const Tensor right = arrays::floats(transpose(b), with_size(a.shape(), -2, b.size(-1)));
  const std::int64_t depth = a.size(-1);
  const std::int64_t columns = b.size(-1);
  const Fresh<float> out = allocate<float>(with_size(a.shape(), -1, columns));
  parallel_for(out.tensor.numel(), 1 + elementwise_grain / (depth + 1), [&](Range range) {
    for (std::int64_t i = range.begin; i < range.end; ++i) {
      const std::int64_t row = i / columns;
      const float* x = data_of<float>(left) + row * depth;
      const float* y = data_of<float>(right) + (row / a.size(-2) * columns + i % columns) * depth;
      float total = 0;
      for (std::int64_t k = 0; k < depth;) {
        float part = 0;
        for (const std::int64_t end = std::min(k + block, depth); k < end; ++k) part += x[k] * y[k];
        total = dtype == DType::f16 ? widen(round_to<Half>(total + part))
                                    : widen(round_to<BFloat16>(total + part));
      }
      out.data[i] = total;
    }
  });
  return out.tensor;
}

Tensor NarrowAccumulator::sum(const Tensor& x) const {
  const Shape rows = without_axis(x.shape(), -1);
  return reshape(matmul(reshape(x, {numel(rows), x.size(-1)}), ones({x.size(-1), 1})), rows);
}

Tensor NarrowAccumulator::sum_of_rows(const Tensor& x) const {
  return sum(transpose(arrays::as_matrix(x)));
}

Tensor NarrowAccumulator::sum_by_id(const Tensor& x, const Tensor& ids, std::int64_t count) const {
  std::map<std::int64_t, std::vector<std::int64_t>> rows;
  for (std::int64_t row = 0; const std::int64_t id : ids.to_vector<std::int64_t>())
    rows[id].push_back(row++);
  const Tensor terms = arrays::as_matrix(x);
  std::vector<Tensor> sums(count, zeros({x.size(-1)}));
  for (const auto& [id, own] : rows)
    sums.at(id) = sum_of_rows(take(terms, 0, Tensor::from_vector({std::ssize(own)}, own)));
  return stack(sums, 0);
}

}  // namespace goldshard
