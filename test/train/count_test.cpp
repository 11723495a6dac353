#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <random>
#include <set>

#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "support/checks.hpp"
#include "support/jobs.hpp"
#include "train/count.hpp"

namespace goldshard::test {
namespace {

// "forward all_reduce tp", and its calls and bytes.
using Calls = std::map<std::string, Shape>;

void add(Calls& all, const std::string& kind, std::int64_t calls, std::int64_t bytes) {
  Shape& totals = all.try_emplace(kind, Shape{0, 0}).first->second;
  totals = {totals[0] + calls, totals[1] + bytes};
}

struct Measured {
  Shape bytes;  // Of the weights and of the moments.
  std::int64_t flops = 0;
  Calls calls = {};
  std::string order = {};
  std::map<std::string, std::string> slices = {};
};

std::string described(const Slice& held, const std::optional<Slice>& updated) {
  return text(to_string(held), ", updating ", updated ? to_string(*updated) : "nothing");
}

// A step as `train` makes it.
Measured measure(const Job& job, const Layout& layout, const Group& world) {
  Trainer trainer(job, layout, world);
  Measured found{{trainer.parameter_bytes(), trainer.optimizer_bytes()}};
  const auto state = trainer.optimizer().state().parameters;
  for (const Parameter& weight : trainer.parameters()) {
    const auto own = state.find(weight.name());
    found.slices[weight.name()] = described(
        weight.slice(), own == state.end() ? std::nullopt : std::optional(own->second.slice));
  }
  Phase now = Phase::forward;
  trainer.observe(
      {[&](Phase phase, int number) { found.order += text(to_string(now = phase), number); }, {}});
  const CommObserver observer(world, [&](const CommEvent& event) {
    if (event.name == "receive") return;
    const Phase phase = event.tag.starts_with("terms of") ? Phase::backward : now;
    add(found.calls, text(to_string(phase), " ", event.name, " ", event.group), 1,
        event.sent_bytes);
  });
  const std::int64_t before = matmul_flops();
  (void)trainer.step(0, nullptr);
  found.flops = matmul_flops() - before;
  return found;
}

std::string listing(const Calls& calls) {
  std::string out;
  for (const auto& [kind, totals] : calls) out += text("\n", kind, " ", totals);
  return out;
}

// What rests on an assumption outside `holds` is left out, but the count must have declared it.
void check_count(const Job& job, const Layout& layout, const std::set<Basis>& holds) {
  const Shape batch = job.batches(0).input_ids.shape();
  INFO(to_string(layout), " in ", job.recipe.precision(), " on ", to_string(batch));
  const graph::Graph& model = *job.model.config.graph;
  const std::vector<ExplainedRank> counted = count(job, batch, layout);
  auto runs =
      run_ranks(layout.ranks(), [&](const Group& all) { return measure(job, layout, all); });
  std::int64_t surplus_flops = 0;
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    CAPTURE(rank);
    const ExplainedRank& own = counted[rank];
    Measured& run = runs[rank];
    CHECK(Shape{own.parameter_bytes, own.optimizer_bytes} == run.bytes);
    std::map<std::string, std::string> slices;
    for (const auto& [name, user] : users_of(model, sections_of(model, layout, rank))) {
      const HeldWeight held = held_weight(model.weight(name), layout, rank);
      slices[name] = described(held.slice, held.updated);
    }
    CHECK(slices == run.slices);

    Calls calls;
    std::map<std::string, Basis> assumed;
    for (const Sends& sends : own.sends) {
      const std::string kind = text(to_string(sends.phase), " ", sends.call, " ", sends.ring.name);
      add(calls, kind, sends.calls, sends.bytes);
      if (sends.basis != Basis::exact && !holds.contains(sends.basis)) assumed[kind] = sends.basis;
    }
    bool is_routed = false;
    for (const auto& [kind, basis] : assumed) {
      if (basis == Basis::each_micro_batch) run.calls[kind] = calls[kind];
      run.calls[kind].at(1) = calls[kind][1];
      is_routed |= basis == Basis::even_routing;
    }
    CHECK(listing(calls) == listing(run.calls));
    if (!is_routed) CHECK(own.matmul_flops == run.flops);
    surplus_flops += own.matmul_flops - run.flops;

    std::string order;
    for (const ExplainedPhase& phase : counted[layout.peer(0, Axis::pipeline, own.pp_index)].phases)
      order += text(to_string(phase.phase), phase.micro_batch);
    CHECK(order == run.order);
  }
  CHECK(surplus_flops == 0);  // Routing only moves work between ranks.
}

// Every token goes to every expert, so its routing is even.
constexpr std::string_view all_experts = R"({
  "model_type": "mixtral", "vocab_size": 31, "hidden_size": 16, "intermediate_size": 10,
  "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
  "num_local_experts": 5, "num_experts_per_tok": 5})";

void check_random_layout(const std::string& name, std::uint64_t seed) {
  INFO("seed ", seed, ": ", name);
  std::mt19937_64 dice(seed);
  const auto up_to = [&](std::int64_t most) { return 1 + static_cast<int>(dice() % most); };
  const auto coin = [&] { return up_to(2) == 1; };
  const ModelSource source = name.empty()
                                 ? with_random_weights(parse_config(all_experts, "", {}), seed)
                                 : open_model("fixtures/models/" + name, seed);
  const graph::Graph& model = *source.config.graph;
  Job job{source,
          open_batches({.batch = up_to(7), .seq = 1 + up_to(12)}, source.config, seed),
          {.dtype = coin() ? DType::f32 : DType::bf16,
           .router_loss = model.can_balance && coin() ? 0.1 : 0}};
  if (up_to(4) == 1) job.recipe.linear_format = linear_formats.at(up_to(4) - 1);
  Layout layout;
  do {
    layout = {.tp = up_to(std::min<std::int64_t>(model.heads, 4)),
              .dp = up_to(3),
              .pp = up_to(3),
              .sequence_parallel = coin(),
              .micro_batches = up_to(4),
              .zero = up_to(4) - 1,
              .reduction = up_to(4) == 1 ? Reduction::rounded : Reduction::exact,
              .cp = up_to(3),
              .cp_order = coin() ? ContextOrder::zigzag : ContextOrder::contiguous,
              .ep = model.experts > 0 ? up_to(4) : 1,
              .schedule = coin() ? Schedule::gpipe : Schedule::one_forward_one_backward,
              .recompute = coin()};
  } while (layout.ranks() > 12 || layout.replicas() % layout.ep != 0);
  check_count(job, layout, {name.empty() ? Basis::even_routing : Basis::exact});
}

TEST_CASE("the count of a step equals what its ranks hold, compute and send") {
  const std::set<std::string> fixtures = fixture_names();
  std::vector<std::string> names(fixtures.begin(), fixtures.end());
  names.insert(names.end(), 4, "");
  // scripts/check-layouts sets this.
  const std::size_t rounds = std::getenv("GOLDSHARD_FULL_SWEEP") != nullptr ? 20 : 1;
  for (std::uint64_t seed = 0; seed < rounds * names.size(); ++seed)
    check_random_layout(names[seed % names.size()], seed);
}

TEST_CASE("so it does with latents, many replicas, and gradients sent for each micro-batch") {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    check_count(
        job_of("fixtures/models/deepseek_v3-variant", {.dtype = dtype}, {.batch = 2, .seq = 5}),
        {.tp = 2}, {});
  }
  check_count(job_of("fixtures/models/gpt2", {}, {.batch = 2, .seq = 4}),
              {.tp = 2, .dp = 17, .sequence_parallel = true}, {});
  check_count(job_of("fixtures/models/llama", {}, {.batch = 96, .seq = 32}),
              {.dp = 2, .micro_batches = 3, .zero = 2}, {Basis::each_micro_batch});
}

// The rules of thumb: 6 flops for each weight and token, and ZeRO-3's three trips of the weights.
TEST_CASE("Llama 3 70B has the counts and the seconds that one works out by hand") {
  const Job job{open_model("../examples/llama3-70b.json", 0), {}, {.dtype = DType::bf16}};
  constexpr std::int64_t weights = 70'553'706'496;
  constexpr std::int64_t hidden = 8192;
  constexpr std::int64_t length = 8192;
  constexpr std::int64_t matrices = weights - 128256 * hidden - 161 * hidden;
  const Layout layout{.dp = 16, .zero = 3};
  const auto ranks = count(job, {16, length}, layout);
  const std::int64_t flops = length * (6 * matrices + 12 * length * hidden * 80);
  const std::int64_t bytes = (2 * weights + 2 * matrices + 4 * weights) / 16 * 15 + 2 * 7;
  CHECK(ranks[9].matmul_flops == flops);
  CHECK(ranks[9].traffic.sent_bytes == bytes);
  CHECK(ranks[9].parameter_bytes + ranks[9].optimizer_bytes == 12 * weights / 16);

  const double computing = static_cast<double>(flops) / 500e12;
  const auto traffic = [&](double rate) { return static_cast<double>(bytes) / (rate * 1e9); };
  const Forecast fast = forecast(ranks, layout, {500, 450, 50, 8});
  CHECK(fast.serial == doctest::Approx(computing + traffic(8 * 50)));
  CHECK(fast.overlapped == doctest::Approx(computing));
  CHECK(fast.bound == "compute");
  CHECK(forecast(ranks, layout, {500, 450, 50, 16}).seconds.at("dp") ==
        doctest::Approx(traffic(450)));
  // Nodes of 5 leave the last rank alone in its node.
  CHECK(forecast(ranks, layout, {500, 450, 50, 5}).seconds.at("dp") ==
        doctest::Approx(traffic(50)));
  const Forecast slow = forecast(ranks, layout, {500, 450, 50, 1});
  CHECK(slow.overlapped == doctest::Approx(traffic(50)));
  CHECK(slow.bound == "dp");
}

TEST_CASE("a pipeline of equal stages has the textbook's bubble") {
  for (const Schedule schedule : {Schedule::gpipe, Schedule::one_forward_one_backward}) {
    const Layout layout{.pp = 3, .micro_batches = 5, .schedule = schedule};
    const auto ranks = count(job_of("tiny-llama"), {5, 8}, layout);
    const Timetable passes = timetable(ranks, layout, [](int, const ExplainedPhase& pass) {
      return pass.phase == Phase::forward ? 1 : 2;
    });
    CHECK(passes.end == 3 * (5 + 2));
    CHECK(passes.bubble() == 2.0 / (5 + 2));
  }
}

}  // namespace
}  // namespace goldshard::test
