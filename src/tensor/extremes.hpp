#pragma once

#include <bit>
#include <limits>
#include <type_traits>

#include "core/rounding.hpp"

// The minimum and maximum of IEEE 754-2019: NaN wins, and -0 lies below +0.
namespace goldshard {

struct Minimum {
  template <class T>
  T operator()(T a, T b) const {
    if constexpr (std::is_floating_point_v<T>) {
      const T tied = std::bit_cast<T>(bits_of(a) | bits_of(b));
      return a < b ? a : b < a ? b : a == b ? tied : std::numeric_limits<T>::quiet_NaN();
    } else {
      return a < b ? a : b;
    }
  }
};

struct Maximum {
  template <class T>
  T operator()(T a, T b) const {
    if constexpr (std::is_floating_point_v<T>) {
      const T tied = std::bit_cast<T>(bits_of(a) & bits_of(b));
      return a > b ? a : b > a ? b : a == b ? tied : std::numeric_limits<T>::quiet_NaN();
    } else {
      return a > b ? a : b;
    }
  }
};

}  // namespace goldshard
