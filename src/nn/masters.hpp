#pragma once

#include <goldshard/nn/parameter.hpp>

namespace goldshard {

struct detail::Masters {
  /// Frees the master of a 16-bit parameter that will not be updated. It then reads as NaN.
  static void forget(const Parameter& parameter);
};

}  // namespace goldshard
