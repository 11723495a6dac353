#pragma once

#include "cli/flags.hpp"
#include "ops/op.hpp"

namespace goldshard::cli {

/// Declares --ranks, and every option that some op takes.
void declare_op_settings(Flags& flags, OpSettings& settings);

/// Throws InputError if an option was given that only other ops take.
void check_options_apply(const Op& op, const Flags& flags);

/// Each op with its inputs and options, for --help.
[[nodiscard]] std::string list_of_ops();

}  // namespace goldshard::cli
