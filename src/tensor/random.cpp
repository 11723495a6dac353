#include <goldshard/tensor/random.hpp>

#include <numbers>

#include <goldshard/tensor/elementwise.hpp>

#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "core/philox.hpp"
#include "core/text.hpp"
#include "tensor/blocks.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

// Calls `use(i, words)` with the 128 random bits of each element of `part`.
template <class Use>
void draw(const Slice& part, const RandomKey& key, Use use) {
  const auto low = [](std::uint64_t x) { return static_cast<std::uint32_t>(x); };
  const std::uint64_t name = hash_name(key.name);
  const std::uint64_t step = key.step;
  const PhiloxWords mixed =
      philox({low(name), low(name >> 32), low(step), low(step >> 32)}, key.seed);
  const std::uint64_t stream = mixed[0] | std::uint64_t{mixed[1]} << 32;
  for_each_run(part, [&](const Run& run) {
    parallel_for(run.size, elementwise_grain, [&](Range range) {
      for (std::int64_t i = range.begin; i < range.end; ++i) {
        const std::uint64_t index = run.global + i;
        use(run.local + i, philox({low(index), low(index >> 32), 0, 0}, stream));
      }
    });
  });
}

float as_fraction(std::uint32_t word) {
  return static_cast<float>(word >> 8) * 0x1p-24F;
}

}  // namespace

Tensor uniform(const Slice& part, const RandomKey& key) {
  const auto out = allocate<float>(part.local_shape());
  draw(part, key,
       [&](std::int64_t i, const PhiloxWords& words) { out.data[i] = as_fraction(words[0]); });
  return out.tensor;
}

// The Box-Muller transform, in f32 primitives. A large matrix is made a few rows at a time.
Tensor normal(const Slice& part, const RandomKey& key) {
  constexpr std::int64_t at_once = 1 << 18;
  if (const Shape shape = part.local_shape();
      numel(shape) > 2 * at_once && shape.size() > 1 && shape[0] > 1) {
    const TensorInBlocks all(shape, DType::f32);
    const std::int64_t width = numel(shape) / shape[0];
    parallel_for(shape[0], ceil_div(at_once, width), [&](Range rows) {
      all.put(rows.begin * width, normal(part.narrow(0, rows), key));
    });
    return all.tensor();
  }
  const auto first = allocate<float>(part.local_shape());
  const auto second = allocate<float>(part.local_shape());
  draw(part, key, [&](std::int64_t i, const PhiloxWords& words) {
    first.data[i] = as_fraction(words[0]);
    second.data[i] = as_fraction(words[1]);
  });
  return sqrt(-2 * log(1 - first.tensor)) * cos(2 * std::numbers::pi * second.tensor);
}

Tensor uniform(const Shape& shape, const RandomKey& key) {
  return uniform(Slice(shape), key);
}
Tensor normal(const Shape& shape, const RandomKey& key) {
  return normal(Slice(shape), key);
}

Tensor random_integers(const Shape& shape, std::int64_t bound, const RandomKey& key) {
  if (bound < 1) refuse("random_integers: the bound must be at least 1, not ", bound);
  const auto out = allocate<std::int64_t>(shape);
  draw(Slice(shape), key, [&](std::int64_t i, const PhiloxWords& words) {
    const std::uint64_t bits = words[0] | std::uint64_t{words[1]} << 32;
    out.data[i] = static_cast<std::int64_t>(bits % static_cast<std::uint64_t>(bound));
  });
  return out.tensor;
}

}  // namespace goldshard
