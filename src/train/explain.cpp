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
  Listener(ExplainedRank& rank, const graph::Graph& model, const Parameters& parameters)
      : rank_(rank), model_(model) {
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
    // What is left completes the gradient of the stage's input.
    for (const std::size_t call : std::exchange(unnamed_, {})) {
      if (calls()[call].subject.empty()) calls()[call].subject = handed_on();
    }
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
      if (!record.name.ends_with(".grad")) continue;
      if (const graph::Call* call = model_.find(record.name)) {
        if (call->is<graph::Experts>()) within_op_ = call->name + ".grad";
        if (call->is<graph::Attention>())
          within_op_ = model_.name_of(call->inputs.back()) + ".grad";
      }
      if (unnamed_.empty()) continue;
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
    } else if (event.name == "all_reduce" && event.tag.starts_with("gradient of call")) {
      subject = calls().end()[-2].subject;  // The same sum goes on over a second group.
    } else if (event.tag == "gradient of reordered tokens" || event.tag == "gradient of rotary" ||
               event.tag == "gradient of scatter_to_region") {
      subject = within_op_;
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
  const graph::Graph& model_;
  std::set<std::string> weights_;
  Trace trace_;
  std::optional<CommEvent> received_;  // For the phase that begins next.
  std::string subject_;
  std::string within_op_;  // For the gradients inside the op that backward has reached.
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
  ExplainedRank rank = placed_rank(layout, world.rank(), job.batches(0).input_ids.size(1));
  const auto meter = std::make_shared<MemoryMeter>();
  const Metered metered(meter);
  Trainer trainer(job, layout, world);
  make_moments(trainer.optimizer());
  take_stock(trainer, rank);
  barrier(world);  // So that loading is not on the timeline.

  const Traffic before = world.traffic();
  const std::int64_t flops_before = matmul_flops();
  Listener listener(rank, *job.model.config.graph, trainer.parameters());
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

ExplainedRank placed_rank(const Layout& layout, int rank, std::int64_t length) {
  return {.tp_index = layout.index(rank, Axis::tensor),
          .dp_index = layout.index(rank, Axis::data),
          .pp_index = layout.index(rank, Axis::pipeline),
          .cp_index = layout.index(rank, Axis::context),
          .ep_index = layout.expert_index(rank),
          .positions = layout.queries(rank, length)};
}

int in_flight(const Layout& layout, int stage) {
  if (layout.pp > 1 && layout.schedule == Schedule::gpipe) return layout.micro_batches;
  return std::min(layout.micro_batches, layout.pp - stage);
}

std::vector<ExplainedPhase> phases_of(const Recipe& recipe, const Layout& layout, int stage) {
  const int all = layout.micro_batches;
  const int ahead = in_flight(layout, stage);
  const bool is_reversed = layout.pp > 1 && layout.schedule == Schedule::gpipe;
  std::vector<ExplainedPhase> phases;
  for (int i = 0; recipe.router_loss != 0 && i < all; ++i)
    phases.push_back({.phase = Phase::forward, .micro_batch = i, .only_counts = true});
  for (int i = 0; i < all + ahead; ++i) {
    if (i >= ahead)
      phases.push_back({Phase::backward, is_reversed ? all - 1 - (i - ahead) : i - ahead});
    if (i < all) phases.push_back({Phase::forward, i});
  }
  phases.push_back({Phase::update, 0});
  return phases;
}

std::vector<ExplainedRank> explain(const Job& job, const Layout& layout) {
  validate(layout, job.model.config);
  return run_ranks(layout.ranks(),
                   [&](const Group& world) { return watch_step(job, layout, world); });
}

// The n-th forward pass of a stage waits for that of the stage before, and backward the other way.
Timetable timetable(const std::vector<ExplainedRank>& ranks, const Layout& layout,
                    const PassTime& time) {
  Timetable table{std::vector<std::vector<Timetable::Slot>>(layout.pp)};
  std::vector<std::map<Phase, std::vector<double>>> ends(layout.pp);
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (int stage = 0; stage < layout.pp; ++stage) {
      auto& slots = table.stages[stage];
      const ExplainedPhase& next =
          ranks[layout.peer(0, Axis::pipeline, stage)].phases.at(slots.size());
      if (next.phase == Phase::update) continue;
      std::vector<double>& own = ends[stage][next.phase];
      double start = slots.empty() ? 0 : slots.back().end;
      const int source = stage + (next.phase == Phase::forward ? -1 : 1);
      if (source >= 0 && source < layout.pp) {
        if (ends[source][next.phase].size() <= own.size()) continue;
        start = std::max(start, ends[source][next.phase][own.size()]);
      }
      own.push_back(start + (time ? time(stage, next) : 1));
      slots.push_back({&next, start, own.back()});
      table.end = std::max(table.end, own.back());
      has_moved = true;
    }
  }
  return table;
}

double Timetable::bubble() const {
  const double all = end * static_cast<double>(stages.size());
  double idle = all;
  for (const auto& slots : stages) {
    for (const Slot& slot : slots) idle -= slot.end - slot.start;
  }
  return std::max(idle, 0.0) / all;
}

}  // namespace goldshard
