#include <goldshard/kernels/judge.hpp>

#include <algorithm>
#include <ostream>

#include "core/ieee_mode.hpp"
#include "judge/op_report.hpp"
#include "judge/ops/options.hpp"

namespace goldshard {

OpOutcome outcome_for(const std::string& name, const NamedTensors& inputs, const OpOptions& options,
                      const std::optional<NamedTensors>& results) {
  const IeeeMode mode;
  const OpSettings settings = settings_for(name, options);
  const Op op = find_op(name, settings);
  // A file may hold other things too. Here an unknown name can only be a slip.
  for (const std::string& given : names_in(inputs)) {
    if (std::none_of(op.inputs.begin(), op.inputs.end(),
                     [&](const OpInput& input) { return input.name == given; }))
      refuse(name, " has no input ", excerpt(given), "; it takes ", describe_inputs(op));
  }
  if (!results) return outcome_of(op, source_of("inputs", inputs), settings, std::nullopt);
  OpOutcome outcome =
      outcome_of(op, source_of("inputs", inputs), settings, source_of("results", *results));
  if (const auto& unknown = outcome.verdict.value().unknown; !unknown.empty()) {
    refuse(name, " has no result ", listed(unknown, excerpt),
           ", which would go unjudged; it gives ",
           listed(names_in(outcome.outputs), {}, most_listed));
  }
  return outcome;
}

OpSettings settings_for(const std::string& name, const OpOptions& options) {
  const Op op = find_op(name);
  OpSettings settings;
  Flags flags;
  declare_op_settings(flags, settings);
  for (const auto& [key, value] : options) {
    std::string spelt = "--" + key;
    std::replace(spelt.begin(), spelt.end(), '_', '-');
    check_option_applies(op, spelt);
    for (Flag& flag : flags.all()) {
      const bool stays_off = flag.value_name.empty() && value.text() == "0";
      if (flag.name == spelt && !stays_off) flag.take(value.text());
    }
  }
  return settings;
}

OptionValue::OptionValue(double number) : text_(format_number(number)) {}

NamedTensors evaluate_op(const std::string& op, const NamedTensors& inputs,
                         const OpOptions& options) {
  return outcome_for(op, inputs, options, std::nullopt).outputs;
}

Verdict judge(const std::string& op, const NamedTensors& inputs, const NamedTensors& results,
              const OpOptions& options) {
  const OpOutcome outcome = outcome_for(op, inputs, options, results);
  return summary(outcome.verdict.value(), report(outcome));
}

std::ostream& operator<<(std::ostream& out, const Verdict& verdict) {
  return out << verdict.report;
}

}  // namespace goldshard
