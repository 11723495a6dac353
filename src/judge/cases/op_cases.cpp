#include "judge/cases/op_cases.hpp"

#include <algorithm>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/ieee_mode.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"
#include "judge/cases/recipes.hpp"
#include "judge/op_report.hpp"

namespace goldshard::cases {
namespace {

// The most that one case may have of each. It then takes about a second to judge.
constexpr double most_elements = 0x1p22;
constexpr double most_products = 0x1p27;

std::vector<std::string> letters_of(const OpInput& input) {
  return input.shape == "*" ? std::vector<std::string>() : split_list(input.shape);
}

bool is_run(const std::string& letter) {
  return letter.find("...") != std::string::npos;
}

std::string option_name(const std::string& flag) {
  std::string name = flag.substr(2);
  std::replace(name.begin(), name.end(), '-', '_');
  return name;
}

std::vector<std::string> flags_of(const Op& op) {
  std::vector<std::string> flags = op.options;
  flags.insert(flags.end(), {"--ranks", "--allow"});
  return flags;
}

Shape shape_of(const OpInput& input, const Draft& draft) {
  Shape shape;
  for (const std::string& letter : letters_of(input)) {
    const Shape sizes = is_run(letter) ? draft.runs.at(letter) : Shape{draft.sizes.at(letter)};
    shape.insert(shape.end(), sizes.begin(), sizes.end());
  }
  return shape;
}

// A draft with its sizes and options, but no inputs yet.
Draft outline(const Op& op, const Recipe& recipe, const Space& space, const Case& own) {
  Draft draft{{}, space.words(own), own.seed};
  for (std::size_t i = 0; i < own.picks.size(); ++i) {
    const Knob& knob = space.knobs[i];
    if (knob.kind == Knob::Kind::size) draft.sizes[knob.name] = knob.sizes[own.picks[i]];
  }
  if (draft.sizes.contains("rows")) draft.runs["..."] = draft.runs["(...)"] = {draft.sizes["rows"]};
  for (const std::string& flag : flags_of(op)) {
    const std::string name = option_name(flag);
    if (draft.words.at(name) != "off") draft.options.emplace(name, draft.words.at(name));
  }
  if (recipe.bind) recipe.bind(draft);
  return draft;
}

double cost_of(const Op& op, const Space& space, const Draft& draft) {
  double elements = 0;
  for (const OpInput& input : op.inputs) {
    double count = draft.has(input.name) ? 1 : 0;
    for (const std::int64_t size : shape_of(input, draft)) count *= static_cast<double>(size);
    elements += count;
  }
  // Attention's scores cost as much as elements do, however narrow its heads.
  double products = 1;
  for (const Knob& knob : space.knobs) {
    const bool is_head = op.name == "attention" && knob.name == "D";
    if (knob.kind == Knob::Kind::size)
      products *= static_cast<double>(draft.sizes.at(knob.name)) + (is_head ? 32 : 0);
  }
  return std::max(elements / most_elements, products / most_products);
}

// Each store of a part of such a gradient may lose half a step. Training avoids it by a loss scale.
bool passes_or_underflows(const OutputVerdict& output) {
  const Mismatch& found = output.mismatch;
  return !found.fails() || (output.dtype == DType::f16 && output.name.ends_with(".grad") &&
                            found.test == Mismatch::Test::element && found.worst_error <= 0x1p-23);
}

RandomKey key_of(const Draft& draft, const std::string& name) {
  return {draft.seed, name};
}

std::uint64_t seed_of(const Draft& draft, const std::string& name) {
  return static_cast<std::uint64_t>(random_integers({}, 1 << 30, {draft.seed, name, 1}).item());
}

}  // namespace

Knob option_knob(std::string name, std::vector<std::string> words) {
  return {std::move(name), Knob::Kind::option, {}, std::move(words)};
}

Knob closed_knob(std::string name, std::vector<std::string> words) {
  return {std::move(name), Knob::Kind::option, {}, std::move(words), true};
}

Tensor Draft::floats(const std::string& name, const Shape& shape, Domain domain) const {
  const DType dtype = parse_dtype(choice("dtype", {"f32", "f16", "bf16"}));
  const Tensor x = cast(normal(shape, key_of(*this, name)), dtype);

  return hardened(domain.least == 0 ? abs(x) : x, words.at(name), seed_of(*this, name), domain);
}

Tensor Draft::integers(const std::string& name, const Shape& shape, std::int64_t bound) const {
  const auto last = static_cast<double>(bound - 1);

  // One id is always the largest, which an index of too few bits gets wrong.
  const Tensor is_last = equal(reshape(arange(numel(shape)), shape), seed % numel(shape));
  return hardened(select(is_last, last, random_integers(shape, bound, key_of(*this, name))),
                  words.at(name), seed_of(*this, name), {.least = 0});
}

bool Draft::has(const std::string& input) const {
  return !words.contains("with_" + input) ||
         choice("with_" + input, {"0", "1", "bool", "float"}) != "0";
}

const std::string& Draft::choice(const std::string& name,
                                 const std::vector<std::string>& known) const {
  const std::string& word = words.at(name);
  if (std::count(known.begin(), known.end(), word) == 0)
    refuse("the choice ", name, " takes ", listed(known, {}, known.size()), ", not ",
           excerpt(word));
  return word;
}

Space space_of(const std::string& name, const std::string& choices) {
  const Op op = find_op(name);
  const Recipe recipe = recipe_of(name);
  Space space{recipe.knobs};
  const auto add = [&](const Knob& knob) {
    const auto is_same = [&](const Knob& other) { return other.name == knob.name; };
    if (std::none_of(space.knobs.begin(), space.knobs.end(), is_same) &&
        std::count(recipe.derived.begin(), recipe.derived.end(), knob.name) == 0)
      space.knobs.push_back(knob);
  };
  add(closed_knob("dtype", {"f32", "f16", "bf16"}));
  for (const std::string& flag : flags_of(op)) add(closed_knob(option_name(flag), {"off"}));
  for (const OpInput& input : op.inputs) {
    for (const std::string& letter : letters_of(input))
      add(size_knob(is_run(letter) ? "rows" : letter, 1, longest_axis));
    if (input.optional && input.name != upstream_name)
      add(closed_knob("with_" + input.name, {"0", "1"}));
    if (input.kind != OpInput::Kind::integer && input.shape != "*")
      add({input.name, Knob::Kind::values, {}, kinds_of_floats()});
  }
  std::stable_sort(space.knobs.begin(), space.knobs.end(),
                   [](const Knob& a, const Knob& b) { return a.kind < b.kind; });
  // Otherwise S would follow T, whatever was chosen for it.
  if (name == "attention" && (" " + choices).find(" S=") != std::string::npos)
    space.narrow("keys=free");
  space.narrow(choices);

  // The values of an input that is never given would only use up turns.
  const Words first = space.words({std::vector<std::size_t>(space.knobs.size())});
  for (Knob& knob : space.knobs) {
    const auto is_absent = [&](const Knob& other) {
      return other.name == "with_" + knob.name && other.count() == 1 && first.at(other.name) == "0";
    };
    if (knob.kind == Knob::Kind::values &&
        std::any_of(space.knobs.begin(), space.knobs.end(), is_absent))
      knob.words.resize(1);
    if (knob.kind == Knob::Kind::size && knob.sizes[0] == 0)
      refuse(name, ": the size ", knob.name, " must be at least 1");
  }
  space.cost = [op, recipe, bare = space](const Case& own) {
    return cost_of(op, bare, outline(op, recipe, bare, own));
  };
  if (const double cost = space.cost({std::vector<std::size_t>(space.knobs.size())}); cost > 64)
    refuse(name, ": even the least of these sizes are too large for a suite; use `judge` on them");
  return space;
}

OpCase case_of(const std::string& name, const Space& space, const Case& own) {
  const IeeeMode mode;
  const Recipe recipe = recipe_of(name);
  Draft draft = outline(find_op(name), recipe, space, own);
  for (const OpInput& input : find_op(name, settings_for(name, draft.options)).inputs) {
    const auto knob = std::find_if(space.knobs.begin(), space.knobs.end(),
                                   [&](const Knob& each) { return each.name == input.name; });
    if (draft.has(input.name) && input.kind != OpInput::Kind::integer &&
        knob != space.knobs.end() && knob->kind == Knob::Kind::values)
      draft.inputs[input.name] = draft.floats(input.name, shape_of(input, draft));
  }
  if (recipe.finish) recipe.finish(draft);
  if (draft.inputs.contains(upstream_name) && draft.options.contains("out_dtype")) {
    Tensor& upstream = draft.inputs[upstream_name];
    upstream = cast(upstream, parse_dtype(draft.words["out_dtype"]));
  }
  return draft;
}

Verdict judge_case(const std::string& op, NamedTensors inputs, const NamedTensors& results,
                   const OpOptions& options) {
  const IeeeMode mode;
  const auto is_gradient = [](const auto& result) { return result.first.ends_with(".grad"); };
  if (std::none_of(results.begin(), results.end(), is_gradient)) inputs.erase(upstream_name);
  const OpOutcome outcome = outcome_for(op, inputs, options, results);
  for (const auto& [name, x] : outcome.outputs) {
    if (op != "cast" && results.contains(name) && is_working_float(x.dtype()) && !all(is_finite(x)))
      return {.report = text("The right ", name, " overflows.\n")};
  }
  const OpVerdict& verdict = outcome.verdict.value();
  if (verdict.status() == Status::fail &&
      std::all_of(verdict.outputs.begin(), verdict.outputs.end(), passes_or_underflows))
    return {.report = "A gradient underflows f16.\n"};
  return summary(verdict, report(outcome));
}

}  // namespace goldshard::cases
