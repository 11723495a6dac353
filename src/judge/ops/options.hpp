#pragma once

#include "core/flags.hpp"
#include "judge/ops/op.hpp"

namespace goldshard {

/// --lr, --betas and --weight-decay.
void declare_adamw_rates(Flags& flags, AdamW& adamw);

/// Declares --ranks, and every option that some op takes.
void declare_op_settings(Flags& flags, OpSettings& settings);

/// Throws InputError unless `op` takes that option.
void check_option_applies(const Op& op, const std::string& option);

/// Throws InputError if an option was given that only other ops take.
void check_options_apply(const Op& op, const Flags& flags);

/// Each op with its inputs and options, for --help.
[[nodiscard]] std::string list_of_ops();

}  // namespace goldshard
