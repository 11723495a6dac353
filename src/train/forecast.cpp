#include <algorithm>
#include <array>

#include "train/count.hpp"

namespace goldshard {
namespace {

// A ring that leaves a node can do so through each of its members there.
double bytes_per_second(const Sends& sends, int rank, const Cluster& cluster) {
  const Ring& ring = sends.ring;
  const int place = rank % cluster.node_size;
  const int before = std::min(ring.index(rank), place / ring.stride);
  const int after =
      std::min(ring.size - 1 - ring.index(rank), (cluster.node_size - 1 - place) / ring.stride);
  const int here = before + 1 + after;
  if (here == ring.size) return 1e9 * cluster.link;
  const bool is_ring = sends.call != "send" && sends.call != "all_to_all";
  return 1e9 * std::min(cluster.link, cluster.network * (is_ring ? here : 1));
}

struct Seconds {
  std::map<std::string, double> by_part;
  // In the forward and in the backward passes, and for traffic that could overlap with them.
  std::array<double, 3> by_phase;

  [[nodiscard]] double in_passes() const { return by_phase[0] + by_phase[1]; }
  [[nodiscard]] double all() const { return in_passes() + by_phase[2]; }
};

Seconds seconds_of(const ExplainedRank& counts, int rank, const Cluster& cluster) {
  const auto computing = [&](std::int64_t flops) {
    return static_cast<double>(flops) / (1e12 * cluster.tflops);
  };
  Seconds seconds{
      {{"compute", computing(counts.matmul_flops)}},
      {computing(counts.forward_flops), computing(counts.matmul_flops - counts.forward_flops), 0}};
  for (const Sends& sends : counts.sends) {
    const double time = static_cast<double>(sends.bytes) / bytes_per_second(sends, rank, cluster);
    const bool is_of_replicas = sends.ring.name.find("dp") != std::string_view::npos;
    seconds.by_part[std::string(sends.ring.name)] += time;
    seconds.by_phase.at(static_cast<std::size_t>(is_of_replicas ? Phase::update : sends.phase)) +=
        time;
  }
  return seconds;
}

}  // namespace

Forecast forecast(const std::vector<ExplainedRank>& ranks, const Layout& layout,
                  const Cluster& cluster) {
  std::vector<Seconds> slowest(layout.pp);  // Each stage goes at the pace of its slowest rank.
  Seconds busiest{};
  double beside = 0;
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    const Seconds seconds = seconds_of(ranks[rank], rank, cluster);
    Seconds& pace = slowest[ranks[rank].pp_index];
    if (seconds.in_passes() > pace.in_passes()) pace = seconds;
    if (seconds.all() > busiest.all()) busiest = seconds;
    beside = std::max(beside, seconds.by_phase[2]);
  }
  const Range samples = ranks[0].samples;
  const bool counts_first = ranks[0].phases.front().only_counts;
  Forecast result{timetable(ranks, layout, [&](int stage, const ExplainedPhase& pass) {
    const double all = slowest[stage].by_phase.at(static_cast<std::size_t>(pass.phase));
    return all * static_cast<double>(layout.micro_batch(samples, pass.micro_batch).size()) /
           static_cast<double>(samples.size()) /
           (counts_first && pass.phase == Phase::forward ? 2 : 1);
  })};
  result.serial = result.passes.end + beside;
  result.overlapped = std::max(result.passes.end, beside);
  result.seconds = busiest.by_part;
  if (const double idle = result.serial - busiest.all(); idle > 1e-9 * result.serial)
    result.seconds["waiting"] = idle;
  result.bound =
      std::max_element(result.seconds.begin(), result.seconds.end(), [](auto& a, auto& b) {
        return a.second < b.second;
      })->first;
  return result;
}

}  // namespace goldshard
