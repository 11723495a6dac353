#include <algorithm>
#include <array>

#include "cli/explain_report.hpp"
#include "cli/json_output.hpp"
#include "core/text.hpp"
#include "io/json.hpp"

namespace goldshard::cli {
namespace {

using Time = std::chrono::steady_clock::time_point;

// The shape is the whole weight's. "optimizer_slice" is the part that this rank updates, or null.
Json to_json(const HeldWeight& weight) {
  return {{"name", weight.name},
          {"shape", weight.slice.global_shape()},
          {"slice", slice_json(weight.slice)},
          {"optimizer_slice", weight.updated ? Json(slice_json(*weight.updated)) : Json()}};
}

// "for" is the tensor that the call completes or spreads, by its name in a golden folder. The dtype
// and shape are of what this rank passed, or got from a receive.
Json to_json(const ExplainedCall& call) {
  const CommEvent& event = call.event;
  return {{"call", event.name},
          {"for", call.subject},
          {"group", event.group},
          {"group_size", event.group_size},
          {"dtype", to_string(event.dtype)},
          {"shape", event.shape},
          {"sent_bytes", event.sent_bytes}};
}

Json to_json(const ExplainedPhase& phase) {
  Json object{{"phase", to_string(phase.phase)}};
  if (phase.phase != Phase::update) object["micro_batch"] = phase.micro_batch;
  if (phase.only_counts) object["only_counts"] = true;
  Json& calls = object["calls"] = Json::array();
  for (const ExplainedCall& call : phase.calls) calls.push_back(to_json(call));
  return object;
}

Json to_json(const Sends& sends) {
  constexpr std::array bases{"exact", "even_routing", "each_micro_batch"};
  return {{"phase", to_string(sends.phase)},
          {"call", sends.call},
          {"group", sends.ring.name},
          {"group_size", sends.ring.size},
          {"calls", sends.calls},
          {"sent_bytes", sends.bytes},
          {"basis", bases.at(static_cast<std::size_t>(sends.basis))}};
}

Json to_json(const ExplainedRank& rank, bool is_counted) {
  const auto [state, activations, gradients] = rank.peak;
  Json object{
      {"tp_index", rank.tp_index},
      {"dp_index", rank.dp_index},
      {"pp_index", rank.pp_index},
      {"cp_index", rank.cp_index},
      {"ep_index", rank.ep_index},
      {"samples", {rank.samples.begin, rank.samples.end}},
      {"parameter_bytes", rank.parameter_bytes},
      {"optimizer_bytes", rank.optimizer_bytes},
      {is_counted ? "estimated_peak_bytes" : "peak_bytes", state + activations + gradients},
      {"at_peak", {{"state", state}, {"activations", activations}, {"gradients", gradients}}},
      {"matmul_flops", rank.matmul_flops},
      {"sent_bytes", rank.traffic.sent_bytes}};
  for (const Range range : rank.positions) object["positions"].push_back({range.begin, range.end});
  object[is_counted ? "sends" : "weights"] = Json::array();
  for (const Sends& sends : rank.sends) object["sends"].push_back(to_json(sends));
  if (is_counted) return object;
  object["exchanged_bytes"] = rank.traffic.exchanged_bytes;
  for (const HeldWeight& weight : rank.weights) object["weights"].push_back(to_json(weight));
  for (const ExplainedPhase& phase : rank.phases) object["phases"].push_back(to_json(phase));
  return object;
}

Time earliest(const std::vector<ExplainedRank>& ranks) {
  Time first = Time::max();
  for (const ExplainedRank& rank : ranks) {
    const ExplainedPhase& phase = rank.phases.front();
    first = std::min(first, phase.start);
    if (!phase.calls.empty()) first = std::min(first, phase.calls.front().event.start);
  }
  return first;
}

// One rank's events.
class Track {
 public:
  Track(Json& events, int rank, Time origin) : events_(events), rank_(rank), origin_(origin) {}

  void describe(const char* property, const Json& value) const {
    events_.push_back(
        {{"ph", "M"}, {"name", property}, {"pid", 1}, {"tid", tid()}, {"args", value}});
  }

  void add(const std::string& name, const char* category, Time start, Time end,
           const Json& details = Json::object()) const {
    events_.push_back({{"ph", "X"},
                       {"name", name},
                       {"cat", category},
                       {"pid", 1},
                       {"tid", tid()},
                       {"ts", microseconds(start)},
                       {"dur", microseconds(end) - microseconds(start)},
                       {"args", details}});
  }

 private:
  // Viewers take thread 0 for the idle thread, and one with the process's id for its main thread.
  [[nodiscard]] int tid() const { return 1000 + rank_; }

  // Whole numbers, so that rounding cannot push a call out of its phase.
  [[nodiscard]] std::int64_t microseconds(Time time) const {
    return std::chrono::duration_cast<std::chrono::microseconds>(time - origin_).count();
  }

  Json& events_;
  int rank_;
  Time origin_;
};

}  // namespace

// Unlike the text, this lists every layer and micro-batch. "bubble" is a share of the slots, and
// "skipped" is true if an f16 gradient overflowed, so that no weight was updated.
void print_json(const Explanation& step, std::optional<std::int64_t> estimated_peak_bytes) {
  Json object{{"bubble", timetable(step.ranks, step.layout).bubble()}};
  if (!step.is_counted) object["skipped"] = step.ranks[0].skipped;
  if (estimated_peak_bytes) object["estimated_peak_bytes"] = *estimated_peak_bytes;
  if (const std::optional<Forecast>& time = step.forecast) {
    object["time"] = {{"seconds", time->seconds},
                      {"serial", time->serial},
                      {"overlapped", time->overlapped},
                      {"bound", time->bound}};
  }
  for (const ExplainedRank& rank : step.ranks)
    object["ranks"].push_back(to_json(rank, step.is_counted));
  print_json(object);
}

std::string timeline(const std::vector<ExplainedRank>& ranks) {
  const Time origin = earliest(ranks);
  Json events = Json::array();
  Track(events, 0, origin).describe("process_name", {{"name", "goldshard"}});
  for (int number = 0; number < std::ssize(ranks); ++number) {
    const ExplainedRank& rank = ranks[number];
    const Track track(events, number, origin);
    track.describe("thread_name", {{"name", text("rank ", number, " (tp ", rank.tp_index, ", dp ",
                                                 rank.dp_index, ", pp ", rank.pp_index, ")")}});
    track.describe("thread_sort_index", {{"sort_index", number}});
    for (const ExplainedPhase& phase : rank.phases) {
      const std::string which = phase.phase == Phase::update ? "" : text(" ", phase.micro_batch);
      track.add(to_string(phase.phase) + which, "compute", phase.start, phase.end.value());
      // The calls of a sum over several groups interleave, and Perfetto drops slices that overlap.
      Time free_from = origin;
      for (const ExplainedCall& call : phase.calls) {
        track.add(text(call.event.name, " ", call.event.group), "communication",
                  std::max(call.event.start, free_from), call.event.end, to_json(call));
        free_from = call.event.end;
      }
    }
  }
  return Json{{"traceEvents", std::move(events)}, {"displayTimeUnit", "ms"}}.dump() + "\n";
}

}  // namespace goldshard::cli
