#pragma once

#include <optional>
#include <string_view>

#include "core/flags.hpp"

namespace goldshard::cli {

/// --memory-limit.
class MemoryOption {
 public:
  void declare(Flags& flags);

  /// Throws an InputError with the estimate if `bytes` are too many for `work`. `remedy` says how
  /// to need fewer. Work that needs much memory or `disk` says so on standard error.
  void require(double bytes, std::string_view work, std::string_view remedy, double disk = 0) const;

 private:
  std::optional<double> gibibytes_;  // By default, what the system allows.
};

}  // namespace goldshard::cli
