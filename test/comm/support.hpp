#pragma once

#include <doctest/doctest.h>

#include <array>
#include <functional>
#include <string>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/core/error.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>
#include <goldshard/testing/same_bits.hpp>

namespace goldshard {

using doctest::Contains;

inline constexpr std::array all_algorithms{Algorithm::exact, Algorithm::ring, Algorithm::tree,
                                           Algorithm::one_shot, Algorithm::two_shot};

/// Row `rank` of `all` [ranks, ...].
inline Tensor row(const Tensor& all, int rank) {
  return reshape(slice(all, 0, {rank, rank + 1}), {all.shape().begin() + 1, all.shape().end()});
}

/// Checks that every rank's all-reduce of its row of `all` gives `expected`.
inline void check_all_reduce(const Tensor& all, const AllReduceOptions& options,
                             const Tensor& expected) {
  const auto program = [&](const Group& world) {
    return all_reduce(row(all, world.rank()), world, options);
  };
  for (const Tensor& result : run_ranks(static_cast<int>(all.size(0)), program)) {
    CHECK(same_bits(result, expected));
  }
}

}  // namespace goldshard
