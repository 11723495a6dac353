#include "train/explain.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"

namespace goldshard {
namespace {

using Clock = std::chrono::steady_clock;

// Listens to one rank's step, and works out what each call was for.
//
// The library's ops do not know their names in a model. In forward the interpreter announces them.
// In backward a call's tag refers to a forward call, or it completes the gradient traced next.
class Listener {
 public:
  Listener(ExplainedRank& rank, const Parameters& parameters) : rank_(rank) {
    for (const Parameter& parameter : parameters) weights_.insert(parameter.name());
  }

  [[nodiscard]] Trace* trace() { return &trace_; }

  void begin(Phase phase, int micro_batch) {
    end_phase(Clock::now());
    rank_.phases.push_back({phase, micro_batch, Clock::now()});
    if (received_) calls().push_back({*std::exchange(received_, std::nullopt), handed_on()});
  }

  void hear(const CommEvent& event) {
    if (event.name == "receive") {
      end_phase(event.start);
      received_ = event;
    } else if (event.name == "send") {
      end_phase(event.start);
      calls().push_back({event, handed_on()});
    } else if (event.tag.starts_with("rows of ")) {
      calls().push_back({event, event.tag.substr(8)});
    } else if (event.tag.starts_with("terms of ")) {
      calls().push_back({event, event.tag.substr(9) + ".grad"});
    } else if (rank_.phases.back().phase == Phase::update) {
      calls().push_back({event, subject_in_update(event)});
    } else if (event.tag.starts_with("maxima of ")) {
      calls().push_back({event, event.tag});
    } else {
      read_trace();
      calls().push_back({event, event.tag});
      name_last_call();
    }
  }

  void announce(const std::string& subject) { subject_ = subject; }

  void end_phase(Clock::time_point time) {
    read_trace();
    unnamed_.clear();
    if (!rank_.phases.empty() && !rank_.phases.back().end) rank_.phases.back().end = time;
  }

 private:
  [[nodiscard]] std::vector<ExplainedCall>& calls() { return rank_.phases.back().calls; }

  [[nodiscard]] std::string handed_on() const {
    return rank_.phases.back().phase == Phase::forward ? "activations" : "gradient of activations";
  }

  [[nodiscard]] std::string subject_in_update(const CommEvent& event) const {
    if (weights_.contains(event.tag))
      return event.tag + (event.name == "all_gather" ? ".updated" : ".grad");
    return event.tag.starts_with("loss") ? "loss" : "grad_norm";
  }

  // Takes the names, and lets the tensors go.
  void read_trace() {
    for (const Traced& record : std::exchange(trace_, {})) {
      if (record.name == "input_ids") rank_.samples = samples_of(record.slice);
      if (!record.name.ends_with(".grad") || unnamed_.empty()) continue;
      calls()[unnamed_.front()].subject = record.name;
      unnamed_.erase(unnamed_.begin());
    }
  }

  // The calls of the loss keep their tags.
  void name_last_call() {
    auto& [event, subject] = calls().back();
    auto& known = gradients_[event.group];
    const bool is_forward = rank_.phases.back().phase == Phase::forward;
    if (is_forward || !subject_.empty()) {
      if (subject_.empty()) return;
      subject = subject_ + (is_forward ? "" : ", again");
      known[text("gradient of call ", event.number)] = known[event.tag] = subject_ + ".grad";
    } else if (!event.tag.empty() && known.contains(event.tag)) {
      subject = known.at(event.tag);
    } else {
      unnamed_.push_back(calls().size() - 1);
    }
  }

  [[nodiscard]] static Range samples_of(const Slice& ids) {
    return ids.ranges(0).empty() ? Range{} : ids.ranges(0).front();
  }

  ExplainedRank& rank_;
  std::set<std::string> weights_;
  Trace trace_;
  std::optional<CommEvent> received_;  // For the phase that begins next.
  std::string subject_;
  // The subjects of backward calls, by group and tag. Each group numbers its own calls.
  std::map<std::string, std::map<std::string, std::string>> gradients_;
  std::vector<std::size_t> unnamed_;  // Reductions that wait for their gradient.
};

void take_stock(const Trainer& trainer, ExplainedRank& rank) {
  const OptimizerState state = trainer.optimizer().state();
  for (const Parameter& parameter : trainer.parameters()) {
    HeldWeight weight{parameter.name(), parameter.slice(), std::nullopt};
    if (const auto found = state.parameters.find(weight.name); found != state.parameters.end())
      weight.updated = found->second.slice;
    rank.weights.push_back(std::move(weight));
  }
  rank.parameter_bytes = trainer.parameter_bytes();
  rank.optimizer_bytes = trainer.optimizer_bytes();
}

// Moments take no memory until the first update, but every later step has them.
void make_moments(Optimizer& optimizer) {
  OptimizerState state = optimizer.state();
  for (auto& [name, parameter] : state.parameters) {
    for (auto& [key, moment] : parameter.tensors) moment = clone(moment);
  }
  optimizer.load_state(state);
}

ExplainedRank watch_step(const Job& job, const Layout& layout, const Group& world) {
  ExplainedRank rank{.tp_index = layout.index(world.rank(), Axis::tensor),
                     .dp_index = layout.index(world.rank(), Axis::data),
                     .pp_index = layout.index(world.rank(), Axis::pipeline),
                     .cp_index = layout.index(world.rank(), Axis::context),
                     .ep_index = layout.expert_index(world.rank()),
                     .positions = layout.queries(world.rank(), job.batches(0).input_ids.size(1))};
  const auto meter = std::make_shared<MemoryMeter>();
  const Metered metered(meter);
  Trainer trainer(job, layout, world);
  make_moments(trainer.optimizer());
  take_stock(trainer, rank);
  barrier(world);  // So that loading is not on the timeline.

  const Traffic before = world.traffic();
  const std::int64_t flops_before = matmul_flops();
  Listener listener(rank, trainer.parameters());
  trainer.observe({std::bind_front(&Listener::begin, &listener),
                   std::bind_front(&Listener::announce, &listener)});
  const CommObserver observer(world, [&](const CommEvent& event) { listener.hear(event); });
  rank.skipped = trainer.step(0, listener.trace()).skipped;
  listener.end_phase(Clock::now());

  for (int i = 0; job.recipe.router_loss != 0 && i < layout.micro_batches; ++i)
    rank.phases[i].only_counts = true;
  rank.peak = meter->at_peak();
  rank.matmul_flops = matmul_flops() - flops_before;
  rank.traffic = {world.traffic().sent_bytes - before.sent_bytes,
                  world.traffic().exchanged_bytes - before.exchanged_bytes};
  return rank;
}

}  // namespace

std::vector<ExplainedRank> explain(const Job& job, const Layout& layout) {
  validate(layout, job.model.config);
  return run_ranks(layout.ranks(),
                   [&](const Group& world) { return watch_step(job, layout, world); });
}

// The n-th forward pass of a stage waits for that of the stage before, and backward the other way.
Slots pipeline_slots(const std::vector<ExplainedRank>& ranks, const Layout& layout) {
  Slots slots(layout.pp);
  std::vector<std::map<Phase, std::size_t>> done(layout.pp);
  while (true) {
    auto before = done;
    for (int stage = 0; stage < layout.pp; ++stage) {
      auto& own = before[stage];
      const ExplainedPhase& next = ranks[layout.peer(0, Axis::pipeline, stage)].phases.at(
          own[Phase::forward] + own[Phase::backward]);
      const int source = stage + (next.phase == Phase::forward ? -1 : 1);
      const bool is_ready =
          next.phase != Phase::update &&
          (source < 0 || source == layout.pp || before[source][next.phase] > own[next.phase]);
      slots[stage].push_back(is_ready ? &next : nullptr);
      if (is_ready) ++done[stage][next.phase];
    }
    if (std::any_of(slots.begin(), slots.end(),
                    [](const auto& row) { return row.back() != nullptr; }))
      continue;
    for (auto& row : slots) row.pop_back();
    return slots;
  }
}

double bubble(const Slots& slots) {
  std::size_t idle = 0;
  for (const auto& row : slots) idle += std::count(row.begin(), row.end(), nullptr);
  return static_cast<double>(idle) / static_cast<double>(slots.size() * slots[0].size());
}

}  // namespace goldshard
