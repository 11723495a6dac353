#pragma once

#include <cstdint>
#include <string>

#include <goldshard/core/slice.hpp>
#include <goldshard/tensor/tensor.hpp>

// An element's random value depends on the key and its global index alone, so a rank can draw its
// slice of a tensor without drawing the rest.
namespace goldshard {

struct RandomKey {
  std::uint64_t seed = 0;
  std::string name = {};
  std::int64_t step = 0;
};

/// f32 multiples of 2^-24 in [0, 1).
[[nodiscard]] Tensor uniform(const Shape& shape, const RandomKey& key);
[[nodiscard]] Tensor uniform(const Slice& part, const RandomKey& key);

/// f32 with mean 0 and variance 1.
[[nodiscard]] Tensor normal(const Shape& shape, const RandomKey& key);
[[nodiscard]] Tensor normal(const Slice& part, const RandomKey& key);

/// i64 in [0, bound).
[[nodiscard]] Tensor random_integers(const Shape& shape, std::int64_t bound, const RandomKey& key);

}  // namespace goldshard
