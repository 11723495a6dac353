#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "judge/ops/op.hpp"
#include "support/checks.hpp"

// Kernels as people write them, from tensor ops that each round to their operands' dtype.

namespace goldshard::test {

[[nodiscard]] inline Tensor noise(const Shape& shape, const char* name, DType dtype = DType::f32) {
  return cast(normal(shape, {.name = name}), dtype);
}

[[nodiscard]] inline Tensor wide(const Tensor& x) {
  return cast(x, DType::f32);
}

/// Keeps the axis.
[[nodiscard]] inline Tensor row_sums(const Tensor& x) {
  return unsqueeze(sum(x, -1), -1);
}

/// Of `term(0)` to `term(count - 1)`, in order.
template <class Term>
[[nodiscard]] Tensor running_sum(std::int64_t count, DType accumulator, Term term) {
  Tensor total = zeros({}, accumulator);
  for (std::int64_t i = 0; i < count; ++i) total = cast(wide(total) + wide(term(i)), accumulator);
  return total;
}

[[nodiscard]] inline Tensor running_row_sums(const Tensor& x, DType accumulator = DType::f32) {
  return running_sum(x.size(-1), accumulator, [&](std::int64_t i) {
    return slice(x, -1, {i, i + 1});
  });
}

/// With `added` to each f32's bits, and then without the lowest `bits`.
[[nodiscard]] inline Tensor cut(const Tensor& x, int bits, std::uint32_t added = 0) {
  std::vector<float> values = x.to_vector<float>();
  for (float& value : values)
    value = std::bit_cast<float>((std::bit_cast<std::uint32_t>(value) + added) >> bits << bits);
  return Tensor::from_vector(x.shape(), values);
}

[[nodiscard]] inline Tensor plain_rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  return x * (1 / sqrt(unsqueeze(mean(x * x, -1), -1) + eps)) * weight;
}

/// One head. Its tensors are [T, D] or [S, D], and its results [1, T, 1, D].
struct PlainAttention {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor seen = ones({}, DType::boolean);

  PlainAttention(DType dtype, std::int64_t queries, std::int64_t keys, std::int64_t width = 64)
      : q(noise({queries, width}, "q", dtype)),
        k(noise({keys, width}, "k", dtype)),
        v(noise({keys, width}, "v", dtype)) {}

  [[nodiscard]] static Tensor as_head(const Tensor& x) {
    return reshape(x, {1, -1, 1, x.size(-1)});
  }

  [[nodiscard]] NamedTensors inputs(NamedTensors more = {}) const {
    more.insert({{"q", as_head(q)}, {"k", as_head(k)}, {"v", as_head(v)}});
    return more;
  }

  /// [T, S]: how far each key lies before each query, if the queries are the last.
  [[nodiscard]] Tensor ages() const {
    return unsqueeze(arange(Range{k.size(0) - q.size(0), k.size(0)}), 1) - arange(k.size(0));
  }

  [[nodiscard]] PlainAttention seeing(const Tensor& keys) const {
    PlainAttention other = *this;
    other.seen = keys;
    return other;
  }

  [[nodiscard]] double scale() const { return 1 / std::sqrt(static_cast<double>(q.size(1))); }

  [[nodiscard]] Tensor scores(DType dtype) const {
    return select(seen, matmul(cast(q, dtype), transpose(cast(k, dtype))) * scale(), -HUGE_VAL);
  }

  [[nodiscard]] Tensor weights(DType dtype) const {
    const Tensor s = wide(scores(dtype));
    return exp(s - unsqueeze(max(s, -1), -1));
  }

  [[nodiscard]] Tensor shares() const {
    return cast(weights(q.dtype()) / row_sums(weights(q.dtype())), q.dtype());
  }

  [[nodiscard]] Tensor eager() const { return as_head(matmul(shares(), v)); }

  /// Scores in f32, weights in the inputs' dtype, and `block` keys added at a time.
  [[nodiscard]] Tensor fused(std::int64_t block = 64, DType accumulator = DType::f32) const {
    const Tensor e = weights(DType::f32);
    const Tensor stored = wide(cast(e, q.dtype()));
    const Tensor total = running_sum((k.size(0) + block - 1) / block, accumulator, [&](auto i) {
      const Range keys{i * block, std::min((i + 1) * block, k.size(0))};
      return matmul(slice(stored, 1, keys), wide(slice(v, 0, keys)));
    });
    return as_head(cast(wide(total) / row_sums(e), q.dtype()));
  }

  [[nodiscard]] NamedTensors eager_gradients(const Tensor& dy) const {
    const Tensor p = wide(shares());
    const Tensor dp = wide(matmul(dy, transpose(v)));
    const Tensor ds = cast(p * (dp - row_sums(p * dp)), q.dtype()) * scale();
    return {{"q.grad", as_head(matmul(ds, k))},
            {"k.grad", as_head(matmul(transpose(ds), q))},
            {"v.grad", as_head(matmul(transpose(shares()), dy))}};
  }
};

}  // namespace goldshard::test
