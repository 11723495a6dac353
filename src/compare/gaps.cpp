#include "compare/gaps.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "core/text.hpp"

namespace goldshard {
namespace {

// Empty for an activation and its gradient, and for a weight before the step.
std::string kind_of(const std::string& name) {
  if (graph::parameter_of(name).value_or(name) == name) return "";
  return name.ends_with(".grad")      ? "gradients"
         : name.ends_with(".updated") ? "new weights"
                                      : "moments";
}

// The run only copies these from the golden folder.
bool is_given(const std::string& name) {
  return name == "input_ids" || name == "labels" || name.ends_with(".dropout_mask") ||
         graph::parameter_of(name) == name;
}

// A rank that lacks its copy of what another rank of its stage dumped. Under ZeRO, a gradient or a
// moment may have one owner, and so may a tensor whose ranges the dump declares.
std::optional<int> rank_without(const Dump& dump, const ManifestTensor& tensor,
                                const Layout& layout) {
  const std::vector<Piece>& pieces = dump.pieces(tensor.name);
  const std::string kind = kind_of(tensor.name);
  if (kind == "moments" || (kind == "gradients" && layout.zero > 1)) return std::nullopt;
  std::set<int> ranks;
  std::set<int> stages;
  for (const Piece& piece : pieces) {
    if (piece.declared || piece.rank >= layout.ranks()) return std::nullopt;
    ranks.insert(piece.rank);
    stages.insert(layout.index(piece.rank, Axis::pipeline));
  }
  for (int rank = 0; rank < std::ssize(tensor.slices); ++rank) {
    const std::optional<Slice>& slice = tensor.slices[rank];
    if (slice && numel(slice->local_shape()) > 0 && !ranks.contains(rank) &&
        stages.contains(layout.index(rank, Axis::pipeline)))
      return rank;
  }
  return std::nullopt;
}

std::vector<std::string> what_is_lacking(const Dump& dump, const Comparison& result) {
  if (!result.missing_ranks.empty())
    return {text("the files of ranks ", listed(result.missing_ranks))};
  std::set<std::string> absent(result.missing.begin(), result.missing.end());
  absent.insert(result.incomplete.begin(), result.incomplete.end());
  std::set<std::string> kinds;
  std::set<int> busy;
  for (const Judgement& each : result.tensors) {
    kinds.insert(kind_of(each.name));
    for (const Piece& piece : dump.pieces(each.name)) {
      if (!is_given(each.name)) busy.insert(piece.rank);
    }
  }
  std::vector<std::string> lacking;
  for (int rank = 0; rank < dump.file_count() && !busy.empty(); ++rank) {
    if (!busy.contains(rank)) lacking.push_back(text("any result of rank ", rank));
  }
  for (const ManifestTensor& tensor : result.manifest.tensors) {
    if (const std::string kind = kind_of(tensor.name); kind.empty() || !kinds.contains(kind))
      continue;
    if (absent.contains(tensor.name)) {
      lacking.push_back(tensor.name);
    } else if (const auto rank = rank_without(dump, tensor, result.manifest.layout)) {
      lacking.push_back(text(tensor.name, " on rank ", *rank));
    }
  }
  return lacking;
}

bool lacks_routing(const Dump& dump, const Manifest& manifest) {
  return std::any_of(manifest.tensors.begin(), manifest.tensors.end(), [&](const auto& tensor) {
    return tensor.name.ends_with(".indices") && dump.pieces(tensor.name).empty();
  });
}

// Near ties make the gradients so uncertain that an update of either sign passes. The new weights'
// resolution does not show that, since they are mostly the old ones.
bool has_blind_updates(const Dump& dump, const Comparison& result) {
  std::set<std::string> kinds;
  for (const Judgement& each : result.tensors) kinds.insert(kind_of(each.name));
  kinds.erase("");
  return kinds == std::set<std::string>{"new weights"} &&
         result.manifest.recipe.dtype != DType::f32 && lacks_routing(dump, result.manifest);
}

std::string remedy_for(const std::vector<Judgement>& blind, const Dump& dump,
                       const Manifest& manifest) {
  const bool lacks_choices = lacks_routing(dump, manifest);
  if (std::any_of(blind.begin(), blind.end(), [](const Judgement& each) { return each.weak; })) {
    return text("dump the modules' outputs and their gradients",
                lacks_choices ? ", and the routers' indices" : "",
                manifest.selection.only.empty() ? "" : ", and name them in --only");
  }
  return lacks_choices ? "dump the routers' indices"
                       : "use milder inputs or a wider dtype, and no wider tolerance";
}

}  // namespace

std::vector<std::string> gaps_of(const Dump& dump, const Comparison& result, bool partial) {
  std::vector<std::string> gaps;
  if (const auto lacking = what_is_lacking(dump, result); !partial && !lacking.empty()) {
    gaps.push_back(text("The dump lacks ", listed(lacking),
                        ". Dump what is missing, or give --partial if it is left out on purpose."));
  }
  if (has_blind_updates(dump, result)) {
    gaps.emplace_back(
        "Without the routers' indices, the new weights of a 16-bit step cannot verify its "
        "gradients. Dump the gradients and the indices too.");
  }
  std::vector<Judgement> blind;
  bool shows_something = false;
  for (const Judgement& each : result.tensors) {
    if (each.mismatch.status() == Status::inconclusive) blind.push_back(each);
    shows_something |= !is_given(each.name) && !each.mismatch.shows_nothing();
  }
  if (!blind.empty()) {
    gaps.push_back(text("Could not verify ",
                        listed(blind, [](const Judgement& each) { return each.name; }),
                        ": the tolerance is so wide that zeros would pass. To show more, ",
                        remedy_for(blind, dump, result.manifest), "."));
  } else if (!shows_something) {
    gaps.emplace_back(
        "The dump has only the step's inputs, or tensors of zeros. Dump its results, such as "
        "the loss and the gradients.");
  }
  return gaps;
}

}  // namespace goldshard
