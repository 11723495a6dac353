// The replay goes on from each dumped tensor, right or wrong, so most failures are faults of their
// own. One follows from an earlier failure if:
//
// 1. they are two names of one value;
// 2. it reads the earlier one, which is not finite or on which the ranks disagree, so that the
// replay
//    could not go on from it;
// 3. it reads the earlier one, and is right given that one's true value; or
// 4. both come from one step that was not dumped, and the earlier one's mistake was made there, or
//    both are wrong in the same way.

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
  const auto add = std::bind_front(add_both_ways, std::ref(constants));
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

// A run with too few digits fails everywhere, so the work is limited. For so many independent
// failures the mistakes upstream are tried, and for so many their own.
constexpr std::size_t most_searches = 8;
constexpr std::size_t most_diagnoses = 64;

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

void Failures::diagnose(Known& known, const std::vector<NodeEvidence>& readings, Search search) {
  for (const NodeEvidence& reading : readings) {
    const Suspect& suspect = reading.suspect;
    const Evidence& bad = suspect.first();
    std::optional<Hypotheses> hypotheses;
    std::vector<Hypotheses::Hypothesis> tried;
    if (search != Search::none) {
      const Tensor errors = added_up({{bad.actual - bad.expected.value, bad.slice}});
      tried = hypotheses.emplace(graph_, reading.node, observe_).all(suspect.expected + errors);
    }
    std::vector<Candidate> candidates;
    for (const Hypotheses::Hypothesis& each : tried) {
      const Mistake& mistake = each.begin()->second;
      const bool is_own = search == Search::own && each.contains(reading.node);
      if (search != Search::all && !is_own && !claims_.contains(mistake.claim)) continue;
      candidates.push_back({mistake, [&](const Evidence& on, std::optional<double> epsilon) {
                              const DumpedRank rank = dumped_rank(dump_, suspect.layout, on.rank);
                              return cast(slice(hypotheses->outcome(each, rank, epsilon), on.slice),
                                          DType::f32);
                            }});
    }
    const Diagnosis found = goldshard::diagnose(suspect, candidates, constants_of(golden_, dump_));
    if (&reading != readings.data() && is_vague(found.cause)) continue;
    const Judgement judgement = known.failure.judgement;
    known.failure = {{judgement.name, bad.rank, bad.mismatch, judgement.weak},
                     found.cause,
                     found.explanation,
                     example_of(bad),
                     heat_map(suspect.ranks),
                     found.claim.empty() ? found.cause : found.claim};
    known.spoiled.clear();
    const auto nearest = std::find_if(tried.begin(), tried.end(), [&](const auto& each) {
      return each.begin()->second.claim == found.claim;
    });
    for (const auto& [node, mistake] : nearest == tried.end() ? Hypotheses::Hypothesis() : *nearest)
      known.spoiled.insert(node);
    if (!is_vague(found.cause)) return;
  }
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
  Known& fresh = known_.emplace(&label, Known{{judgement}, label.node}).first->second;
  std::set<replay::NodeId> read;
  std::set<replay::NodeId> undumped;
  for (std::set wanted{label.node}; !wanted.empty();) {
    const replay::NodeId id = wanted.extract(std::prev(wanted.end())).value();
    read.insert(id);
    if (id != label.node && is_observed_(id)) continue;
    undumped.insert(id);
    if (graph_.nodes[id].formula) fresh.calls.insert(graph_.call_of(id));
    for (const auto& [name, input] : graph_.nodes[id].inputs) wanted.insert(input);
  }
  if (const auto failure = misplaced_piece(dump_, judgement.name)) {
    fresh.failure = *failure;
    return;
  }
  const Suspect& suspect = readings.at(0).suspect;
  fresh.misleads =
      judgement.mismatch.test == Mismatch::Test::finite || find_differing_replicas(suspect);

  // Whether it follows from an earlier failure that passes `test`.
  const auto follows = [&](const std::function<bool(const Known&)>& test) {
    const auto end = known_.find(&label);
    const auto found =
        std::find_if(known_.begin(), end, [&](const auto& each) { return test(each.second); });
    if (found == end) return false;
    const FailedTensor& source = found->second.failure;
    fresh.failure = {.judgement = judgement,
                     .claim = source.claim,
                     .follows = source.follows.empty() ? source.judgement.name : source.follows};
    return true;
  };
  const auto meet = [](const std::set<replay::NodeId>& a, const std::set<replay::NodeId>& b) {
    return std::any_of(a.begin(), a.end(), [&](replay::NodeId id) { return b.contains(id); });
  };
  std::optional<bool> is_right;
  const auto is_consequence = [&](const Known& other) {
    if (other.node == label.node || meet(other.spoiled, undumped)) return true;
    if (!read.contains(other.node)) return false;
    if (!other.misleads && !is_right) is_right = is_right_without_failures(readings[0]);
    return other.misleads || is_right.value();
  };
  const auto is_alike = [&](const Known& other) {
    return other.failure.claim == fresh.failure.claim && meet(other.calls, fresh.calls);
  };
  if (follows(is_consequence)) return;

  // The cheapest search first. A bug in shared code shows in every layer, so it will do to find
  // again what has been found.
  const bool is_first = &label == known_.begin()->first;
  const Search widest = is_first || claims_.size() < most_searches ? Search::all : Search::own;
  for (const Search search : {Search::none, Search::found_before, widest}) {
    if (is_first && search != widest) continue;
    diagnose(fresh, readings, search);
    if (follows(is_alike)) return;
    const bool is_known = !is_vague(fresh.failure.cause) && claims_.contains(fresh.failure.claim);
    if (is_known || claims_.size() >= most_diagnoses) break;
  }
  claims_.insert(fresh.failure.claim);
}

std::vector<FailedTensor> Failures::all() const {
  std::vector<FailedTensor> failures;
  for (const auto& [label, known] : known_) failures.push_back(known.failure);
  return failures;
}

}  // namespace goldshard
