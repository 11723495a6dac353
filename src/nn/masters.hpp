#pragma once

#include <functional>

#include <goldshard/nn/parameter.hpp>

#include "autodiff/node.hpp"

namespace goldshard {

using detail::Masters;

/// What optimizers and the program may do to a parameter.
struct detail::Masters {
  [[nodiscard]] static Node& node(const Parameter& parameter);
  static void freeze(const Parameter& parameter);
  /// Frees the master of a 16-bit parameter that will not be updated. It then reads as NaN.
  static void forget(const Parameter& parameter);

  /// From now on it keeps only those `rows`, and `gather` makes the whole from every rank's.
  static void keep_rows(const Parameter& parameter, Range rows,
                        std::function<Tensor(const Tensor&)> gather);
  [[nodiscard]] static bool keeps_rows(const Parameter& parameter);
  static void assign_rows(const Parameter& parameter, const Tensor& rows);
};

}  // namespace goldshard
