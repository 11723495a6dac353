#include "compare/to_rounding.hpp"

#include <algorithm>
#include <memory>

#include "compare/judge.hpp"
#include "core/text.hpp"
#include "judge/diagnosis/causes.hpp"

namespace goldshard {
namespace {

using replay::Keyless;

std::ptrdiff_t failures(const Judge& judge) {
  const std::vector<Judgement> all = judge.judgements();
  return std::count_if(all.begin(), all.end(),
                       [](const Judgement& each) { return each.mismatch.fails(); });
}

bool is_in_forward_or_backward(const std::string& name) {
  return !graph::parameter_of(name) || name.ends_with(".grad");
}

// A run with too few digits fails in its first product or nearly everywhere, and a bug in few
// places.
bool seems_narrow(const Comparison& result, std::ptrdiff_t failed) {
  const std::string& why = result.failures.at(0).cause;
  if (why == cause::tf32 || why == cause::narrow_operands) return true;
  const auto is_of_the_step = [](const Judgement& each) {
    return is_in_forward_or_backward(each.name);
  };
  return 5 * failed >=
             std::count_if(result.tensors.begin(), result.tensors.end(), is_of_the_step) &&
         (why == cause::unknown || why == cause::replicas_differ ||
          why == cause::narrow_accumulator);
}

// The rounding of a 16-bit file can hide that of a 16-bit run.
std::optional<std::string> storage_note(const Dump& dump, const Comparison& result) {
  for (const Judgement& each : result.tensors) {
    const DType dtype = dump.dtype(dump.pieces(each.name).at(0));
    if (!is_in_forward_or_backward(each.name) || !arrays::is_narrow(dtype)) continue;
    return text("The golden folder is f32, but the dump holds ", dtype, ". If it was computed in ",
                dtype, " too, write the folder with --dtype ", dtype, ".");
  }
  return std::nullopt;
}

// TF32 has the digits of f16.
std::optional<std::string> precision_note(const GoldenFolder& golden, const Dump& dump,
                                          const CompareOptions& options, Assumptions assumed,
                                          std::ptrdiff_t failed) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    assumed.dtype = dtype;
    if (10 * failures(Judge(golden, dump, options, assumed)) > failed) continue;
    return dtype == DType::bf16 ? "The golden folder is f32, but the dump has the errors of bf16: "
                                  "write the folder with --dtype bf16."
                                : "The golden folder is f32, but the dump has the errors of TF32 "
                                  "or f16: turn TF32 off, or write the folder with --dtype f16.";
  }
  return std::nullopt;
}

// The advice to allow a cause, if the dump then has no failure.
std::optional<std::string> allowing_note(const GoldenFolder& golden, const Dump& dump,
                                         const CompareOptions& options, const Assumptions& assumed,
                                         const Comparison& result, std::ptrdiff_t failed) {
  const std::string& why = result.failures.at(0).cause;
  // A 16-bit sum over tokens that is too far off to be granted may be all that fails.
  const std::string& first = result.failures[0].judgement.name;
  const bool is_token_sum = why == cause::unknown && first.ends_with(".grad") &&
                            graph::parameter_of(first) &&
                            result.manifest.recipe.dtype != DType::f32;
  const bool may_be_narrow = is_token_sum || seems_narrow(result, failed);
  for (const std::string& cause : lost_digits) {
    const bool applies =
        (cause == cause::narrow_accumulator) != (result.manifest.recipe.dtype == DType::f32);
    CompareOptions wider = options;
    if (!applies || (is_lost_digits(why) ? why != cause : !may_be_narrow) ||
        !wider.allowed.insert(cause).second || failures(Judge(golden, dump, wider, assumed)) > 0)
      continue;
    return text("All that fails has the errors of ", cause, ". ", advice_to_allow(cause));
  }
  return std::nullopt;
}

}  // namespace

void judge_to_rounding(const GoldenFolder& golden, const Dump& dump, const CompareOptions& options,
                       Comparison& result) {
  Assumptions assumed;
  // Where it is open how the run treats a query without a key, trials come first.
  auto judge = std::make_unique<Judge>(golden, dump, options,
                                       Assumptions{.diagnoses = !golden.predicts_from_padding()});
  for (const Keyless eager : {Keyless::average, Keyless::coarse}) {
    if (failures(*judge) == 0 || !golden.predicts_from_padding()) break;
    if (eager == Keyless::coarse && result.manifest.recipe.dtype != DType::f16) break;
    auto other = std::make_unique<Judge>(golden, dump, options, Assumptions{eager});
    if (failures(*other) >= failures(*judge)) continue;
    judge = std::move(other);
    assumed = {eager};
  }
  // So it is if noise hides whose mean the gradients are of. Only a reading that explains all
  // counts.
  const std::size_t readings = judge->factors().open_readings();
  for (std::size_t reading = 0; reading < readings; ++reading) {
    for (const Keyless keyless : {Keyless::zeros, Keyless::average}) {
      if (failures(*judge) == 0 || (keyless != Keyless::zeros && !golden.predicts_from_padding()))
        break;
      const Assumptions trial{.keyless = keyless, .reading = reading};
      auto other = std::make_unique<Judge>(golden, dump, options, trial);
      if (failures(*other) > 0) continue;
      judge = std::move(other);
      assumed = trial;
    }
  }
  if (assumed.keyless != Keyless::zeros) {
    result.notes.emplace_back(
        "Read as if a query with no key averages its whole row, as in eager attention. "
        "The golden values have zeros there, so the losses differ. They agree if the first "
        "label after padding is -100.");
  }
  result.tensors = judge->judgements();
  const std::ptrdiff_t failed = failures(*judge);
  if (failed > 0 && golden.predicts_from_padding())
    judge = std::make_unique<Judge>(golden, dump, options, Assumptions{assumed.keyless, {}, true});
  if (failed > 0) result.failures = judge->failures();
  for (const std::string& note : judge->readings()) result.notes.push_back(note);

  if (const std::string bad = result.failures.empty() ? "" : result.failures[0].judgement.name;
      graph::parameter_of(bad) == bad) {
    result.notes.push_back(
        text("The step must start from the weights in ", (golden.path() / "model").string(), "."));
  }
  for (const ManifestTensor& tensor : result.manifest.tensors) {
    if (!tensor.name.ends_with(".indices") || !dump.pieces(tensor.name).empty()) continue;
    result.notes.push_back(
        text("Tokens near a tie may have gone to other experts, which blunts the verdict on all ",
             "that follows. Dump each router's choice, such as ", tensor.name, "."));
    break;
  }
  std::optional<std::string> note;
  if (failed > 0) note = allowing_note(golden, dump, options, assumed, result, failed);
  if (note) result.notes.push_back(*note);
  if (result.manifest.recipe.dtype != DType::f32) return;
  note.reset();
  if (failed > 0 && seems_narrow(result, failed))
    note = precision_note(golden, dump, options, assumed, failed);
  if (!note) note = storage_note(dump, result);
  if (note) result.notes.push_back(*note);
}

}  // namespace goldshard
