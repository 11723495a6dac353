#include "optim/state.hpp"

#include "core/text.hpp"
#include "tensor/set_up.hpp"

namespace goldshard {
namespace {

// A state without its values.
std::string outline(const OptimizerState& state, const std::string& name) {
  const auto found = state.parameters.find(name);
  if (found == state.parameters.end()) return "nothing";
  std::string out = to_string(found->second.slice);
  for (const auto& [key, tensor] : found->second.tensors)
    out += text(", ", key, " ", describe(tensor));
  return out;
}

}  // namespace

void require_same_outline(const OptimizerState& given, const OptimizerState& needed) {
  for (const OptimizerState* side : {&given, &needed}) {
    for (const auto& [name, state] : side->parameters) {
      if (state.step < 0) refuse("the state of \"", name, "\" is at step ", state.step);
      if (outline(given, name) == outline(needed, name)) continue;
      refuse("for \"", name, "\" the state holds ", outline(given, name), ", but this rank needs ",
             outline(needed, name));
    }
  }
}

OptimizerState resharded(const std::vector<OptimizerState>& saved, const OptimizerState& needed) {
  if (saved.empty()) refuse("there are no saved states");
  OptimizerState result{{}, saved[0].loss_scale};
  for (const auto& [name, wanted] : needed.parameters) {
    std::map<std::string, std::vector<Shard>> shards;
    for (const OptimizerState& rank : saved) {
      const auto found = rank.parameters.find(name);
      if (found == rank.parameters.end()) continue;
      const ParameterState& theirs = found->second;
      const ParameterState& mine =
          result.parameters.try_emplace(name, ParameterState{wanted.slice, theirs.step})
              .first->second;
      if (theirs.step != mine.step || rank.loss_scale != result.loss_scale)
        refuse("the saved states of \"", name, "\" are from different steps");
      for (const auto& [key, value] : theirs.tensors) shards[key].push_back({value, theirs.slice});
    }
    for (const auto& [key, all] : shards) {
      try {
        result.parameters[name].tensors[key] = clone(slice(assemble(all), wanted.slice));
      } catch (const InputError& error) {
        refuse("the saved ", key, " of \"", name, "\" does not fit: ", error.what());
      }
    }
  }
  return result;
}

std::map<std::int64_t, std::int64_t> gather_steps(const OptimizerState& state,
                                                  const std::vector<GroupRef>& groups) {
  std::map<std::int64_t, std::int64_t> steps;
  for (const auto& [name, own] : state.parameters) steps[fingerprint(name)] = own.step;
  for (const GroupRef& group : groups) {
    Numbers mine;
    for (const auto& [name, step] : steps) mine.insert(mine.end(), {name, step});
    for (const Numbers& theirs : all_gather_list(mine, group, "step counts")) {
      for (std::size_t i = 0; i < theirs.size(); i += 2) steps.emplace(theirs[i], theirs[i + 1]);
    }
  }
  return steps;
}

}  // namespace goldshard
