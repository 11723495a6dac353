// The replay goes on from each dumped tensor, right or wrong, so most failures are faults of their
// own. One follows from an earlier failure if:
//
// 1. they are two names of one value;
// 2. it reads the earlier one, on which the ranks disagree, so that the replay could follow only
// one;
// 3. it reads the earlier one, and has no clear cause, or is right given that one's true value; or
// 4. both come from one step that was not dumped, and it has the same cause or no clear one.

#include "compare/failures.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard {
namespace {

std::vector<Constant> constants_of(const GoldenFolder& golden, const Dump& dump) {
  const Layout& layout = golden.manifest().layout;
  const Tensor labels = golden.read("labels");
  const double valid = sum(not_equal(shifted_labels({labels, labels}), ignored_label)).item();
  const auto count = [](auto n) { return static_cast<double>(n); };
  std::vector<Constant> constants;
  const auto add = [&](double value, const std::string& meaning) {
    if (value == 1) return;
    constants.push_back({value, meaning});
    constants.push_back({1 / value, "1 over " + meaning});
  };
  std::vector<Constant> sizes{
      {count(layout.tp), "the number of tensor-parallel ranks"},
      {count(layout.dp), "the number of data-parallel ranks"},
      {count(layout.pp), "the number of stages"},
      {count(layout.micro_batches), "the number of micro-batches"},
      {count(layout.cp), "the number of context-parallel ranks"},
      {count(layout.ep), "the number of expert-parallel ranks"},
      {count(layout.replicas()), "the number of data and context ranks"},
      {count(layout.tp * layout.replicas()), "the number of ranks in a stage"},
      {count(dump.file_count()), "the number of ranks"}};
  for (Constant& size : sizes) {
    for (const Constant& other : std::span(sizes).first(6)) {
      if (&size < &other && size.value == other.value) size.meaning += ", or " + other.meaning;
    }
    add(size.value, size.meaning);
  }
  for (const Constant& size : sizes) add(std::sqrt(size.value), "the root of " + size.meaning);
  add(valid, "the number of valid tokens");
  add(valid / count(labels.numel()), "the share of all tokens that are valid");
  add(valid / count(labels.numel() - labels.size(0)), "the share of all targets that are valid");
  for (const Constant& plain : plain_constants()) constants.push_back(plain);
  return constants;
}

// A run with too few digits fails everywhere, so the work is limited. For so many failures all
// known mistakes are tried, and for so many those that have been found before.
constexpr int most_searches = 8;
constexpr int most_diagnoses = 64;

bool is_vague(const std::string& cause) {
  return cause == cause::unknown || cause == cause::replicas_differ;
}

std::optional<FailedTensor> misplaced_piece(const Dump& dump, const std::string& name) {
  for (const Piece& piece : dump.pieces(name)) {
    if (piece.misfit.empty()) continue;
    const Finding copies = find_copies(dump.read_stored(piece), piece.slice.global_shape());
    return FailedTensor{{name, piece.rank, misplaced},
                        copies ? cause::replica_as_shard : cause::shape,
                        copies.value_or(piece.misfit)};
  }
  return std::nullopt;
}

}  // namespace

DumpedRank dumped_rank(const Dump& dump, const Layout& layout, int rank) {
  return {layout, rank % layout.ranks(),
          [&dump](const std::string& name, int peer) { return dump.locate(name, peer); }};
}

std::string example_of(const Evidence& evidence) {
  const std::int64_t index = evidence.mismatch.worst;
  const auto at = [&](const Tensor& x) {
    return brief(slice(reshape(x, {-1}), 0, {index, index + 1}).item(), 8);
  };
  const Shape place = evidence.slice.global_coordinates(index);
  return text(place.empty() ? "it" : text("element ", place), " is ", at(evidence.actual), ", not ",
              at(evidence.expected.value));
}

Failures::Failures(const GoldenFolder& golden, const Dump& dump, const replay::StepGraph& graph,
                   Hypotheses::Observe observe, std::function<bool(replay::NodeId)> is_observed)
    : golden_(golden),
      dump_(dump),
      graph_(graph),
      observe_(std::move(observe)),
      is_observed_(std::move(is_observed)) {}

FailedTensor Failures::diagnosed(const Judgement& judgement, const NodeEvidence& reading,
                                 bool is_thorough) {
  const Suspect& suspect = reading.suspect;
  const Evidence& bad = suspect.first();
  std::optional<Hypotheses> hypotheses;
  std::vector<Candidate> candidates;
  if (is_thorough || (diagnosed_ <= most_diagnoses && !claims_.empty())) {
    const Tensor own = added_up({{bad.actual - bad.expected.value, bad.slice}});
    for (const auto& each :
         hypotheses.emplace(graph_, reading.node, observe_).all(suspect.expected + own)) {
      const Mistake& mistake = each.begin()->second;
      if (!is_thorough && !claims_.contains(mistake.claim)) continue;
      candidates.push_back({mistake, [&, each](const Evidence& on, std::optional<double> epsilon) {
                              const DumpedRank rank = dumped_rank(dump_, suspect.layout, on.rank);
                              return cast(slice(hypotheses->outcome(each, rank, epsilon), on.slice),
                                          DType::f32);
                            }});
    }
  }
  const Diagnosis found = diagnose(suspect, candidates, constants_of(golden_, dump_));
  if (!found.claim.empty()) claims_.insert(found.claim);
  return {{judgement.name, bad.rank, bad.mismatch, judgement.weak},
          found.cause,
          found.explanation,
          example_of(bad),
          is_thorough ? std::optional(heat_map(suspect.ranks)) : std::nullopt};
}

// A bug in shared code shows in every layer, so the mistakes that have been found come first.
FailedTensor Failures::best_of(const Judgement& judgement,
                               const std::vector<NodeEvidence>& readings, bool is_first) {
  ++diagnosed_;
  std::optional<FailedTensor> found;
  for (const bool is_thorough : {false, true}) {
    if (is_thorough ? !is_first && ++searched_ >= most_searches : is_first) continue;
    found.reset();
    for (const NodeEvidence& reading : readings) {
      const FailedTensor failure = diagnosed(judgement, reading, is_thorough);
      if (!found || !is_vague(failure.cause)) found = failure;
      if (!is_vague(failure.cause)) break;
    }
    // A pattern may hide a mistake that has not been tried yet.
    if (found.value().explanation.starts_with("It is what results")) break;
  }
  return found.value();
}

bool Failures::is_right_without_failures(const NodeEvidence& reading) const {
  std::set<replay::NodeId> failed;
  for (const auto& [label, known] : known_) failed.insert(known.node);
  const Hypotheses again(graph_, reading.node, [&](replay::NodeId node) {
    return failed.contains(node) ? std::nullopt : observe_(node);
  });
  const Evidence& bad = reading.suspect.first();
  const Tensor right = without(bad.padding, cast(slice(again.right(), bad.slice), DType::f32));
  return 2 * arrays::norm(bad.actual - right) < arrays::norm(bad.actual - bad.expected.value);
}

void Failures::add(const replay::Label& label, const Judgement& judgement,
                   const std::vector<NodeEvidence>& readings) {
  Known fresh{{judgement}, label.node};
  std::set<replay::NodeId> read;
  for (std::set wanted{label.node}; !wanted.empty();) {
    const replay::NodeId id = wanted.extract(std::prev(wanted.end())).value();
    const replay::Node& node = graph_.nodes[id];
    read.insert(id);
    if (id != label.node && is_observed_(id)) continue;
    if (node.formula) fresh.calls.insert(graph_.call_of(id));
    for (const auto& [name, input] : node.inputs) wanted.insert(input);
  }
  // The earliest failure that passes `test`.
  const auto earlier = [&](const auto& test) -> const Known* {
    const auto end = known_.lower_bound(&label);
    const auto found =
        std::find_if(known_.begin(), end, [&](const auto& entry) { return test(entry.second); });
    return found == end ? nullptr : &found->second;
  };
  const Known* source = earlier([&](const Known& other) {
    return other.node == label.node || (read.contains(other.node) && other.ranks_disagree);
  });
  const Known* input = earlier([&](const Known& other) { return read.contains(other.node); });
  const Known* relative = earlier([&](const Known& other) {
    return std::any_of(other.calls.begin(), other.calls.end(),
                       [&](replay::NodeId call) { return fresh.calls.contains(call); });
  });
  if (diagnosed_ >= most_diagnoses && source == nullptr)
    source = input != nullptr ? input : relative;

  const auto root_of = [&](const Known& other) -> const FailedTensor& {
    const std::string& name = other.failure.follows;
    return name.empty() ? other.failure : earlier([&](const Known& each) {
                                            return each.failure.judgement.name == name;
                                          })->failure;
  };
  if (const auto failure = misplaced_piece(dump_, judgement.name)) {
    fresh.failure = *failure;
  } else {
    const Suspect& suspect = readings.at(0).suspect;
    fresh.ranks_disagree = find_differing_replicas(suspect).has_value();
    if (source == nullptr && input != nullptr && is_right_without_failures(readings[0]))
      source = input;
    if (source == nullptr) {
      const bool is_first = known_.empty() || &label < known_.begin()->first;
      const std::string& cause = (fresh.failure = best_of(judgement, readings, is_first)).cause;
      const bool is_unclear = is_vague(cause) || cause == cause::non_finite;
      if (relative != nullptr && (is_unclear || cause == root_of(*relative).cause))
        source = relative;
      if (input != nullptr && is_unclear) source = input;
    }
    if (source != nullptr)
      fresh.failure = {.judgement = judgement, .follows = root_of(*source).judgement.name};
  }
  known_.emplace(&label, fresh);
}

std::vector<FailedTensor> Failures::all() const {
  std::vector<FailedTensor> failures;
  for (const auto& [label, known] : known_) failures.push_back(known.failure);
  return failures;
}

}  // namespace goldshard
