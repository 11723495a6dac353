#include "compare/judge.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard {
namespace {

using namespace replay;

// How closely f32 arithmetic reproduces a loss or a norm, as a share of it.
constexpr double scalar_precision = 2e-6;

Setting setting_of(const GoldenFolder& golden, const Dump& dump, const Assumptions& assumed,
                   const Allowed& allowed) {
  const Manifest& manifest = golden.manifest();
  Recipe recipe = manifest.recipe;
  recipe.dtype = assumed.dtype.value_or(recipe.dtype);
  const Layout& layout = manifest.layout;
  // A dump with more ranks than the manifest may have split any sum over all of them.
  const int surplus = dump.file_count() > layout.ranks() ? dump.file_count() : 1;
  const int token_ranks = layout.replicas() * (layout.sequence_parallel ? layout.tp : 1);
  return {golden.config(),
          recipe,
          layout,
          manifest.optimizer_step,
          model_input(golden.batch(),
                      assumed.keyless == Keyless::zeros ? Trailing::as_text : Trailing::masked),
          std::max(layout.tp, surplus),
          std::max(token_ranks, surplus) * layout.micro_batches,
          [&](const std::string& name) { return golden.read(name); },
          [&](const std::string& name) { return golden.earlier_moment(name); },
          [&](const std::string& name) { return !dump.pieces(name).empty(); },
          [&](const std::string& name, int rank) { return dump.locate(name, rank); },
          assumed.keyless,
          [&](const std::string& name, const Tensor& rest) {
            const auto observed = dump.pieces(name).empty() ? std::nullopt : observe(dump, name);
            return observed ? overlay(*observed, rest) : rest;
          },
          allowed,
          manifest.steps - 1};
}

// A tensor that is off by more than may be granted unasked has to pass without the grant.
void limit_grant(Evidence& evidence, const Tensor& granted, const Tensor& size) {
  const Mismatch limit = beyond_grant(evidence, size);
  evidence.mismatch.resolution = std::min(evidence.mismatch.resolution, limit.resolution);
  if (!limit.fails()) return;
  const auto rest = [](double all, double part) {
    return std::sqrt(std::max(square(all) - square(part), 0.0));
  };
  Expectation careful = evidence.expected;
  careful.error_stddev = pointwise(rest, careful.error_stddev, granted);
  careful.peak = pointwise(rest, careful.peak, granted);
  evidence.mismatch = mismatch(evidence.actual, careful);
  evidence.expected = careful;
}

// Where nothing more could be dumped, a tolerance that would pass zeros is cut to half the values'
// size. What lies beyond that may still be right, and so stays inconclusive.
void limit_blindness(Evidence& evidence) {
  constexpr double most = 0.5;
  const Tensor& right = evidence.expected.value;
  if (norm(evidence.actual - right) < most * norm(right)) evidence.mismatch.resolution = most;
}

}  // namespace

std::optional<Observation> observe(const Dump& dump, const std::string& name) {
  const std::vector<Piece>& pieces = dump.pieces(name);
  if (std::any_of(pieces.begin(), pieces.end(), [](const Piece& p) { return !p.misfit.empty(); }))
    return std::nullopt;
  const Shape& shape = pieces.at(0).slice.global_shape();
  if (pieces.size() == 1 && pieces[0].slice.is_whole()) {
    const Tensor stored = dump.read(pieces[0]);
    return Observation{
        floats(stored, shape), {}, is_narrow(stored.dtype()) ? stored.dtype() : DType::f32};
  }
  const Fresh<float> global = allocate<float>(shape);
  std::fill_n(global.data, numel(shape), 0.0F);
  std::vector<std::uint8_t> covered(numel(shape));
  Observation observed{global.tensor};
  std::vector<float> spread;
  for (const Piece& piece : pieces) {
    const Tensor stored = dump.read(piece);
    if (is_narrow(stored.dtype())) observed.stored = stored.dtype();
    const Tensor held = floats(stored, stored.shape());
    const float* values = data_of<float>(held);
    for_each_element(piece.slice, [&](std::int64_t local, std::int64_t index) {
      if (std::exchange(covered[index], 1) == 0) global.data[index] = values[local];
      if (!(std::abs(values[local] - global.data[index]) > 0)) return;
      spread.resize(covered.size());
      spread[index] = std::max(spread[index], std::abs(values[local] - global.data[index]));
    });
  }
  if (!spread.empty()) observed.spread = Tensor::from_vector(shape, spread);
  if (std::find(covered.begin(), covered.end(), 0) != covered.end())
    observed.covered = Tensor::from_vector(shape, covered);
  return observed;
}

Judge::Judge(const GoldenFolder& golden, const Dump& dump, const CompareOptions& options,
             const Assumptions& assumptions)
    : golden_(golden),
      dump_(dump),
      options_(options),
      setting_(setting_of(golden, dump, assumptions, options.allowed)),
      graph_(step_graph(setting_)),
      factors_(assumptions.reading) {
  std::vector<const Label*> dumped;
  for (const Label& label : graph_.labels) {
    if (setting_.is_dumped(label.name)) labels_.emplace(label.node, dumped.emplace_back(&label));
  }
  if (assumptions.diagnoses) {
    const auto adopted = [this](NodeId node) -> std::optional<Observation> {
      const auto how = adopted_.find(node);
      if (how == adopted_.end()) return std::nullopt;
      return mended(observed_as_one_mean(how->second.name).value(), how->second);
    };
    failures_.emplace(golden, dump, graph_, adopted,
                      [this](NodeId node) { return adopted_.contains(node); });
  }
  Replay run(graph_, dumped, setting_.recipe.dtype,
             setting_.allowed.contains(cause::tf32) ? 0x1p-10 : 0);
  run.run([&](NodeId node, const Prediction& expected) { return judge_node(run, node, expected); });
}

// Later nodes start from what was dumped, right or wrong, so that a fault shows where it is.
std::optional<Observation> Judge::judge_node(Replay& run, NodeId node, const Prediction& expected) {
  std::optional<Observation> observed;
  for (auto [entry, end] = labels_.equal_range(node); entry != end; ++entry) {
    const Label& label = *entry->second;
    factors_.learn(label.name, expected, golden_, dump_, setting_);
    const bool is_own = judge_label(run, label, {node, expected});
    if (options_.on_progress) options_.on_progress(judgements_.size(), labels_.size());
    const Mismatch& found = judgements_.at(&label).mismatch;
    // The golden folder has a given tensor with all its digits.
    const bool is_known = graph_.nodes[node].role == Role::given &&
                          (!found.fails() || !is_float(golden_.find(label.name)->dtype));
    if (observed || !is_own || is_known || found.test == Mismatch::Test::finite) continue;
    observed = observed_as_one_mean(label.name);
    // In f16 a second moment is mostly 0, from which no update follows.
    if (observed && observed->stored == DType::f16 && graph_.nodes[node].role == Role::update)
      observed.reset();
    if (!observed) continue;
    // Only rounding may widen what follows. Padding is not judged, and may hold anything.
    if (found.fails()) observed->spread.reset();
    if (auto& spread = observed->spread) {
      const Slice all(spread->shape());
      spread = without(golden_.padding(label.name, all), factors_.undo(label.name, all, *spread));
    }
    const Adoption& how =
        adopted_[node] = {label.name, stray_padding(label.name, *observed, expected)};
    observed = mended(*observed, how);
  }
  return observed;
}

// Padding is not judged, but the token after it may be predicted from it. So the replay follows the
// dump there too, in each row that could be right, and otherwise the golden values.
std::optional<Tensor> Judge::stray_padding(const std::string& name, const Observation& observed,
                                           const Prediction& expected) const {
  const std::optional<Tensor> padding = golden_.padding(name, Slice(observed.value.shape()));
  // Under a linear format, padding shares its scales with the text, whatever it holds.
  if (!padding || setting_.recipe.linear_format) return std::nullopt;
  const double limit = options_.tolerance_scale * element_limit(padding->numel());
  const auto fits = [&, stored = computing_in(observed.stored)](double x, double right,
                                                                double peak) {
    return std::abs(x - right) <= limit * in_quadrature(peak, stored.error_stddev(right)) ? 1 : 0;
  };
  const Tensor row_fits = min(pointwise(fits, observed.value, expected.value, expected.peak), -1);
  return logical_and(*padding, equal(unsqueeze(row_fits, -1), 0));
}

std::optional<Observation> Judge::observed_as_one_mean(const std::string& name) const {
  std::optional<Observation> observed = observe(dump_, name);
  if (observed)
    observed->value = factors_.undo(name, Slice(observed->value.shape()), observed->value);
  return observed;
}

// Where stray rows reach the loss, their rounding counts too, and so they are replayed.
Observation Judge::mended(Observation observed, const Adoption& how) const {
  if (!how.stray || !any(*how.stray)) return observed;
  if (golden_.predicts_from_padding()) {
    observed.covered =
        select(*how.stray, 0, observed.covered.value_or(ones(observed.value.shape())));
  } else {
    observed.value = select(*how.stray, cast(golden_.read(how.name), DType::f32), observed.value);
  }
  return observed;
}

bool Judge::judge_label(Replay& run, const Label& label, Interpretation own) {
  const auto sharpened = [](Interpretation each) {
    each.expected.error_stddev = each.expected.peak = abs(each.expected.value) * scalar_precision;
    each.expected.drift = 0;
    each.expected.in_all = zeros({});
    return each;
  };
  const Node& node = graph_.nodes[own.node];
  const OpCall call = run.call_of(own.node);
  for (const Mistake& mistake : node.all_mistakes(call)) {
    // Lost digits are slow to simulate, and in a whole step they show without that.
    if (!mistake.is_telltale || is_lost_digits(mistake.cause) || own.expected.inherits_noise)
      continue;
    own.telltales.push_back(
        {mistake, [wrong = outcome_of(mistake, call, own)](const Evidence& on, auto) {
           return slice(wrong, on.slice);
         }});
  }
  Judgement& judgement = judgements_[&label] = judge_interpretation(label.name, own);
  if (judgement.mismatch.fails() && !options_.allowed.empty()) {
    // A σ cannot describe a sum that stalls.
    for (const Mistake& mistake : node.all_mistakes(call)) {
      if (options_.allowed.contains(mistake.cause))
        own.allowed.push_back(outcome_of(mistake, call, own));
    }
    judgement = judge_interpretation(label.name, own);
  }
  const bool is_telltale = !judgement.mismatch.fails() && matches_a_mistake(call, label, own);
  if (is_telltale) judgement = judge_interpretation(label.name, own = sharpened(own));
  if (!judgement.mismatch.fails()) return true;

  std::vector<Interpretation> interpretations{own};
  for (const Alternative& alternative : label.alternatives) {
    const Interpretation reading{alternative.node, run.expect(alternative.node),
                                 alternative.is_by_data_rank};
    if (!reading.is_by_data_rank) interpretations.push_back(reading);
    const Judgement other =
        judge_interpretation(label.name, is_telltale ? sharpened(reading) : reading);
    if (other.mismatch.fails()) continue;
    judgement = other;
    interpretations_[alternative.meaning].push_back(label.name);
    return false;
  }
  std::vector<NodeEvidence> readings;
  for (const Interpretation& each : interpretations) {
    if (failures_) readings.push_back(reading_of(label.name, each));
  }
  if (failures_) failures_->add(label, judgement, readings);
  return label.alternatives.empty();
}

Tensor Judge::outcome_of(const Mistake& mistake, OpCall call, const Interpretation& read,
                         int rank) const {
  call.placement.rank = dumped_rank(dump_, setting_.layout, rank);
  const NamedTensors results = mistake.outcome(call);
  const std::string& name = graph_.nodes[read.node].output;
  return results.contains(name) ? results.at(name) : read.expected.value;
}

// A scalar's tolerance is wide enough for careless rounding, and so for small bugs too. But if it
// equals the outcome of a known mistake to f32's precision, that is no accident of rounding.
bool Judge::matches_a_mistake(const OpCall& call, const Label& label,
                              const Interpretation& interpretation) const {
  if (interpretation.expected.value.ndim() > 0 || interpretation.expected.inherits_noise)
    return false;
  const double right = interpretation.expected.value.item();
  const double close = scalar_precision * std::abs(right);
  for (const Piece& piece : dump_.pieces(label.name)) {
    const Tensor stored = dump_.read(piece);
    const double actual = stored.item();
    if (std::abs(actual - right) <= 20 * close || is_narrow(stored.dtype()) ||
        fits_in(cast(stored, DType::f32), setting_.recipe.dtype)) {
      continue;
    }
    for (const Mistake& mistake : graph_.nodes[label.node].all_mistakes(call)) {
      if (!is_lost_digits(mistake.cause) &&
          std::abs(outcome_of(mistake, call, interpretation, piece.rank).item() - actual) < close)
        return true;
    }
  }
  return false;
}

Evidence Judge::evidence(const Piece& piece, const Interpretation& interpretation) const {
  const Node& node = graph_.nodes[interpretation.node];
  const Tensor stored = dump_.read(piece);
  const std::optional<Tensor> padding = golden_.padding(piece.name, piece.slice);
  const Tensor actual = without(padding, factors_.undo(piece.name, piece.slice, stored));
  const auto part_of = [&](const Tensor& x) {
    if (!interpretation.is_by_data_rank) return slice(x, piece.slice);
    const int index = setting_.layout.index(piece.rank % setting_.layout.ranks(), Axis::data);
    return reshape(slice(x, 0, {index, index + 1}), {});
  };
  const Tensor value = without(padding, part_of(interpretation.expected.value));

  const DType dtype = setting_.recipe.dtype;
  const bool is_rounded = fits_in(actual, dtype);
  const auto widened = [&](const Tensor& error_stddev) {
    Tensor all = part_of(error_stddev);
    if (is_narrow(stored.dtype())) all = hypot(all, rounded(value, computing_in(stored.dtype())));
    if (is_rounded && node.narrow_roundings > 0) {
      all = hypot(all, rounded(abs(value) + node.narrow_operand, computing_in(dtype),
                               node.narrow_roundings));
    }
    return without(padding, times(all, options_.tolerance_scale));
  };
  const Tensor error_stddev = widened(interpretation.expected.error_stddev);
  const Expectation expected{
      value,
      error_stddev,
      interpretation.expected.inherits_noise ? widened(interpretation.expected.peak) : error_stddev,
      {},
      options_.tolerance_scale * interpretation.expected.drift,
      times(part_of(broadcast_to(interpretation.expected.in_all,
                                 interpretation.expected.value.shape())),
            options_.tolerance_scale)};
  // Cutting off shows only against a prediction that has no noise of its own.
  const bool may_be_cut =
      is_rounded && !interpretation.expected.inherits_noise && options_.tolerance_scale <= 1;
  Evidence result{piece.rank,
                  piece.slice,
                  actual,
                  expected,
                  may_be_cut ? mismatch(actual, expected, dtype) : mismatch(actual, expected),
                  padding};
  Mismatch& found = result.mismatch;
  if (!found.fails() && options_.tolerance_scale <= 1)
    (void)find_telltale(result, interpretation.telltales, is_rounded ? dtype : DType::f32);
  if (const std::optional<Grant>& grant = interpretation.expected.grant;
      grant && !found.fails() && !options_.allowed.contains(cause::narrow_accumulator)) {
    limit_grant(result, times(part_of(grant->error_stddev), options_.tolerance_scale),
                part_of(grant->size));
  }
  if (found.fails() && !interpretation.allowed.empty()) {
    std::vector<Tensor> outcomes;
    for (const Tensor& outcome : interpretation.allowed) outcomes.push_back(part_of(outcome));
    found = mismatch_allowing(result, outcomes);
  }
  // A choice of experts has no scale.
  if (!is_float(golden_.placement(piece.name).dtype)) found.resolution = 0;
  if (found.status() != Status::inconclusive) return result;
  const bool is_gradient = piece.name.ends_with(".grad") || node.role == Role::update;
  const DType coarsest = is_narrow(stored.dtype()) ? stored.dtype() : dtype;
  found.is_zero = (is_gradient && interpretation.expected.cancels) ||
                  is_zero_to_rounding({value, zeros({})}, coarsest) ||
                  largest(golden_.read(piece.name)) == 0;
  if (!found.is_zero && interpretation.expected.undumped_layers == 0 &&
      options_.tolerance_scale <= 1)
    limit_blindness(result);
  return result;
}

Judgement Judge::judge_interpretation(const std::string& name,
                                      const Interpretation& interpretation) const {
  std::optional<Judgement> worst;
  // An error in all of a tensor fails on the rank that sees it best.
  double resolution = 0;
  bool is_zero = true;
  for (const Piece& piece : dump_.pieces(name)) {
    const Mismatch found =
        piece.misfit.empty() ? evidence(piece, interpretation).mismatch : misplaced;
    if (!worst || found.ratio > worst->mismatch.ratio)
      worst = {name, piece.rank, found, interpretation.expected.undumped_layers > 0};
    if (found.resolution > 0 && (resolution == 0 || found.resolution < resolution))
      resolution = found.resolution;
    is_zero = is_zero && found.status() == Status::pass;
    if (found.fails()) break;
  }
  worst.value().mismatch.resolution = resolution;
  worst.value().mismatch.is_zero = is_zero && resolution >= 1;
  return worst.value();
}

std::vector<std::string> Judge::readings() const {
  std::vector<std::string> notes;
  if (!factors_.meaning().empty()) {
    notes.push_back(text("The gradients of activations are read as those of ", factors_.meaning(),
                         ". Those of parameters must still be the whole batch's."));
  }
  for (const auto& [meaning, names] : interpretations_) {
    notes.push_back(text("Read as ", meaning, ": ",
                         names.size() == 1 ? names[0] : text(names.size(), " of the tensors"),
                         "."));
  }
  return notes;
}

std::vector<Judgement> Judge::judgements() const {
  std::vector<Judgement> all;
  for (const auto& [label, judgement] : judgements_) all.push_back(judgement);
  return all;
}

NodeEvidence Judge::reading_of(const std::string& name,
                               const Interpretation& interpretation) const {
  Suspect suspect{{}, interpretation.expected.value, setting_.layout, setting_.recipe.dtype};
  for (const Piece& piece : dump_.pieces(name)) {
    if (piece.misfit.empty() && numel(piece.slice.local_shape()) > 0)
      suspect.ranks.push_back(evidence(piece, interpretation));
  }
  return {interpretation.node, suspect};
}

}  // namespace goldshard
