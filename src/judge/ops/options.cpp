#include "judge/ops/options.hpp"

#include <algorithm>

#include "core/table.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

template <class Enum>
std::vector<std::pair<std::string, Enum>> by_name(const std::vector<Enum>& values) {
  std::vector<std::pair<std::string, Enum>> choices;
  choices.reserve(values.size());
  for (const Enum value : values) choices.emplace_back(to_string(value), value);
  return choices;
}

void declare_optional(Flags& flags, std::string name, std::optional<double>& target,
                      Bounds<double> bounds, std::string help) {
  flags.add({std::move(name), "X", std::move(help), [&target, bounds](const std::string& digits) {
               target = parse_real(digits, bounds);
             }});
}

void declare_collectives(Flags& flags, OpSettings& settings) {
  using enum ReduceOp;
  using enum Algorithm;
  flags.begin_group("Collectives");
  flags.choice("--reduce", settings.reduce, by_name<ReduceOp>({sum, avg, min, max, prod}),
               "The reduction");
  flags.choice("--algorithm", settings.algorithm,
               by_name<Algorithm>({exact, ring, tree, one_shot, two_shot}),
               "Sum exactly, or in the order of a real system's algorithm");
  flags.number("--root", settings.root, {0}, "The rank that sends or receives");
}

void declare_layers(Flags& flags, OpSettings& settings) {
  flags.begin_group("Norms and loss");
  flags.number("--label-smoothing", settings.label_smoothing, {0, 1},
               "The label smoothing of cross_entropy");
  declare_optional(
      flags, "--eps", settings.eps, {0},
      "Epsilon. The default is 1e-5 for layer_norm, 1e-6 for rms_norm and 1e-8 for adamw");
  flags.begin_group("Attention and rotary embeddings");
  declare_optional(flags, "--scale", settings.scale, {-1e30, 1e30},
                   "Multiply the scores by X. The default is 1/sqrt(D)");
  flags.choice("--mask", settings.causality,
               {{"causal", Causality::bottom_right},
                {"top-left", Causality::top_left},
                {"none", Causality::none}},
               "With causal, the T queries are the last of the S positions. With top-left they are "
               "the first, as with PyTorch's is_causal");
  flags.add({"--window", "N", "Sliding window: a query sees the last N positions, its own included",
             [&settings](const std::string& digits) {
               settings.window = parse_integer(digits, {1, std::int64_t{1} << 40});
             }});
  declare_optional(flags, "--softcap", settings.softcap, {1e-30, 1e30},
                   "Cap the scores at X tanh(score / X)");
  flags.choice("--layout", settings.heads_first, {{"bthd", false}, {"bhtd", true}},
               "The order of the axes of attention's tensors");
  flags.number("--theta", settings.theta, {0}, "The base of the rotary frequencies");
  flags.number("--position", settings.position, {0, 1 << 24}, "The position of the first token");
  flags.choice("--pairs", settings.pairs,
               {{"halves", RotaryPairs::halves}, {"interleaved", RotaryPairs::interleaved}},
               "Rotate the pairs of features (i, i + D/2), or (2i, 2i + 1)");
  flags.begin_group("Quantization and low precision");
  flags.number("--bits", settings.quantization.bits, {2, 8},
               "Bits for each weight: 2, 3, 4, 5, 6 or 8");
  flags.number("--group-size", settings.quantization.group_size, {32, 128},
               "How many weights share a scale: 32, 64 or 128");
}

// One of these values by its name, with none by default.
template <class Enum>
void declare_optional(Flags& flags, const std::string& name, std::optional<Enum>& target,
                      const std::vector<Enum>& values, const std::string& help) {
  const auto named = by_name(values);
  flags.choice(name, target, {named.begin(), named.end()}, help);
}

void declare_low_precision(Flags& flags, OpSettings& settings) {
  using enum BlockFormat;
  using enum Hardware;
  flags.toggle("--saturate", settings.saturate,
               "Clamp a cast that overflows to the largest finite value");
  declare_optional(flags, "--format", settings.format, {mxfp8, mxfp4, nvfp4},
                   "The block format, also of codes and scales that are stored as u8");
  flags.choice("--scale-rule", settings.scale_rule,
               {{"ocp", ScaleRule::ocp}, {"nvidia", ScaleRule::nvidia}},
               "How a block's scale is chosen");
  flags.toggle("--swizzle", settings.swizzle,
               "Scales are stored in tiles, as tensor cores read them");
  declare_optional(flags, "--hardware", settings.hardware, {v100, a100, ada, h100, b200},
                   "Model the tensor cores of this GPU");
}

std::string joined(const std::vector<std::string>& words) {
  std::string out;
  for (const std::string& word : words) out += " " + word;
  return out;
}

}  // namespace

void declare_adamw_rates(Flags& flags, AdamW& adamw) {
  flags.number("--lr", adamw.lr, {0}, "AdamW's learning rate");
  flags.add({"--betas", "X,Y", "AdamW's decay rates",
             [&adamw](const std::string& list) {
               const auto parts = split_list(list);
               if (parts.size() != 2)
                 refuse("needs two numbers, as in 0.9,0.999, not \"", list, "\"");
               adamw.beta1 = parse_fraction(parts[0]);
               adamw.beta2 = parse_fraction(parts[1]);
             },
             text(adamw.beta1, ",", adamw.beta2)});
  flags.number("--weight-decay", adamw.weight_decay, {0}, "AdamW's decoupled weight decay");
}

void declare_op_settings(Flags& flags, OpSettings& settings) {
  flags.add({"--ranks", "N",
             "Split the work over N ranks. The reference result does not depend on it",
             [&settings](const std::string& digits) {
               settings.ranks = static_cast<int>(parse_integer(digits, {1, max_op_ranks}));
             },
             "1, or R for a collective"});
  flags.add({"--out-dtype", "T", "The result's dtype: f32, f16 or bf16, or any dtype for cast",
             [&settings](const std::string& name) { settings.out_dtype = parse_dtype(name); },
             "the first input's"});
  declare_allowed(flags, settings.allowed);
  declare_collectives(flags, settings);
  declare_layers(flags, settings);
  declare_low_precision(flags, settings);
  flags.begin_group("AdamW");
  flags.number("--step", settings.step, {1}, "AdamW's step count, from 1");
  declare_adamw_rates(flags, settings.adamw);
  flags.end_group();
}

void check_option_applies(const Op& op, const std::string& option) {
  if (option == "--ranks" || option == "--allow" ||
      std::count(op.options.begin(), op.options.end(), option) > 0)
    return;
  refuse(op.name, " does not take ", option, "; it takes --ranks --allow", joined(op.options));
}

void check_options_apply(const Op& op, const Flags& flags) {
  for (const Op& other : all_ops()) {
    for (const std::string& option : other.options) {
      if (flags.given(option)) check_option_applies(op, option);
    }
  }
}

std::string list_of_ops() {
  std::vector<Row> rows;
  for (const Op& op : all_ops()) {
    rows.push_back({op.name, op.summary});
    rows.push_back(
        {"", text("  ", describe_inputs(op), op.options.empty() ? "" : ";", joined(op.options))});
  }
  return table(rows, "ll");
}

}  // namespace goldshard
