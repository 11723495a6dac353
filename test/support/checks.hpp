#pragma once

#include <doctest/doctest.h>

#include <string>

#include <goldshard/core/error.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>
#include <goldshard/testing/same_bits.hpp>

/// `expression` must throw an InputError whose message contains `words`.
#define CHECK_REFUSES(expression, words) \
  CHECK_THROWS_WITH_AS((void)(expression), doctest::Contains(words), goldshard::InputError)

namespace goldshard::test {

/// ‖actual - expected‖ ÷ ‖expected‖, in f64.
[[nodiscard]] inline double relative_error(const Tensor& actual, const Tensor& expected) {
  REQUIRE(actual.shape() == expected.shape());
  const Tensor wanted = cast(expected, DType::f64);
  const Tensor error = cast(actual, DType::f64) - wanted;
  return sqrt(sum(error * error) / sum(wanted * wanted)).item();
}

}  // namespace goldshard::test
