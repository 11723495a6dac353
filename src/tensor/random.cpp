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

// `convert` of the 128 random bits of each element of `part`.
template <class T, class Convert>
Tensor draw(const Slice& part, const RandomKey& key, Convert convert) {
  const auto out = allocate<T>(part.local_shape());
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
        out.data[run.local + i] = convert(philox({low(index), low(index >> 32), 0, 0}, stream));
      }
    });
  });
  return out.tensor;
}

Tensor uniform_from_word(const Slice& part, const RandomKey& key, int word) {
  return draw<float>(part, key, [=](const PhiloxWords& words) {
    return static_cast<float>(words[word] >> 8) * 0x1p-24F;
  });
}

}  // namespace

Tensor uniform(const Slice& part, const RandomKey& key) {
  return uniform_from_word(part, key, 0);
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
  const Tensor radius = sqrt(-2 * log(1 - uniform_from_word(part, key, 0)));
  return radius * cos(2 * std::numbers::pi * uniform_from_word(part, key, 1));
}

Tensor uniform(const Shape& shape, const RandomKey& key) {
  return uniform(Slice(shape), key);
}
Tensor normal(const Shape& shape, const RandomKey& key) {
  return normal(Slice(shape), key);
}

Tensor random_integers(const Shape& shape, std::int64_t bound, const RandomKey& key) {
  if (bound < 1) refuse("random_integers: the bound must be at least 1, not ", bound);
  return draw<std::int64_t>(Slice(shape), key, [=](const PhiloxWords& words) {
    const std::uint64_t bits = words[0] | std::uint64_t{words[1]} << 32;
    return static_cast<std::int64_t>(bits % static_cast<std::uint64_t>(bound));
  });
}

}  // namespace goldshard
