#include <algorithm>
#include <iostream>

#include "cli/command.hpp"
#include "cli/job_options.hpp"
#include "cli/json_output.hpp"
#include "cli/terminal.hpp"
#include "core/table.hpp"
#include "core/text.hpp"
#include "train/check.hpp"
#include "train/option_table.hpp"

namespace goldshard::cli {
namespace {

// Several layouts, and for contrast one with ordinary reductions, which is no part of the verdict.
struct Sweep {
  std::vector<CheckResult> layouts;
  std::optional<CheckResult> contrast;

  // The first of the layouts with the worst status.
  [[nodiscard]] const CheckResult& worst() const {
    return *std::max_element(layouts.begin(), layouts.end(),
                             [](const auto& a, const auto& b) { return a.status() < b.status(); });
  }
  [[nodiscard]] Status status() const { return worst().status(); }
};

std::string describe(const FirstDifference& first) {
  std::string where = text("The first difference is in step ", first.step, ", in ", first.tensor);
  if (!first.problem.empty()) return text(where, ": ", first.problem, ".\n");
  return text(where, ",\non rank ", first.rank, " at ", first.index, ": dense has ",
              static_cast<float>(first.dense), " and sharded has ",
              static_cast<float>(first.sharded), ", ", first.ulps,
              first.ulps == 1 ? " ulp" : " ulps", " of ", first.dtype, " apart.\n");
}

std::string losses(const CheckResult& result) {
  constexpr std::size_t most = 6;
  const std::size_t count = result.losses.size();
  std::string out = "Loss by step:";
  for (std::size_t i = 0; i < count; ++i) {
    if (i < most / 2 || count - i <= most / 2) out += " " + fixed(result.losses[i], 6);
    if (i == most / 2 && count > most) out += " ...";
  }
  return out + "\n";
}

// The largest of each figure over the ranks.
RankUsage busiest(const CheckResult& result) {
  RankUsage most;
  for (const RankUsage& rank : result.ranks) {
    for (const auto field :
         {&RankUsage::parameter_bytes, &RankUsage::optimizer_bytes, &RankUsage::matmul_flops,
          &RankUsage::sent_bytes, &RankUsage::peak_bytes}) {
      most.*field = std::max(most.*field, rank.*field);
    }
  }
  return most;
}

Row sweep_row(const CheckResult& result) {
  const RankUsage most = busiest(result);
  return {to_string(result.layout),
          text(result.layout.ranks()),
          percent(most.parameter_bytes, result.dense.parameter_bytes),
          percent(most.matmul_flops, result.dense.matmul_flops),
          with_commas(result.comparison.differing),
          result.comparison.sharded_digest.hex()};
}

Row usage_row(const std::string& name, const RankUsage& usage, double seconds,
              const Digest& digest) {
  return {name,
          in_bytes(usage.parameter_bytes),
          in_bytes(usage.optimizer_bytes),
          in_bytes(usage.peak_bytes),
          fixed(static_cast<double>(usage.matmul_flops) / 1e9, 2),
          in_bytes(usage.sent_bytes),
          fixed(seconds, 2),
          digest.hex()};
}

std::string scope(const TraceComparison& comparison) {
  return text(with_commas(comparison.elements), " values in ", with_commas(comparison.tensors),
              " tensors");
}

std::string inconclusive(const CheckResult& result) {
  return text("INCONCLUSIVE: no bit differs, but ", result.gap, ".\n");
}

constexpr const char* what_is_compared = "(activations, gradients, optimizer state and weights)";

std::string text_report(const CheckResult& result) {
  const TraceComparison& comparison = result.comparison;
  std::string out = text("Dense against ", to_string(result.layout), ":\n\n");
  out += table({{"", "weights", "optimizer", "peak", "GFLOP", "sent", "seconds", "digest"},
                usage_row("dense", result.dense, result.dense_seconds, comparison.dense_digest),
                usage_row(text("busiest of ", result.layout.ranks()), busiest(result),
                          result.sharded_seconds, comparison.sharded_digest)},
               "lrrrrrrl");
  out += "\n" + losses(result);
  if (result.status() == Status::inconclusive) return out + inconclusive(result);
  if (!comparison.first)
    return text(out, "IDENTICAL: not a bit differs among ", scope(comparison), "\n",
                what_is_compared, ".\n");
  return text(out, "DIFFERENT: ", with_commas(comparison.differing), " of ", scope(comparison),
              " differ.\n", describe(*comparison.first));
}

std::string text_report(const Sweep& sweep) {
  const CheckResult& any = sweep.layouts.front();
  std::vector<Row> rows{{"layout", "ranks", "weights/rank", "flops/rank", "differing", "digest"},
                        {"dense", "1", "100%", "100%", "", any.comparison.dense_digest.hex()}};
  for (const CheckResult& result : sweep.layouts) rows.push_back(sweep_row(result));
  if (sweep.contrast) rows.push_back(sweep_row(*sweep.contrast));

  std::string out = text("Each layout is compared with the dense run on ", scope(any.comparison),
                         "\n", what_is_compared, ".\n\n", table(rows, "lrrrrl"), "\n", losses(any));
  const CheckResult& worst = sweep.worst();
  if (const auto& first = worst.comparison.first)
    return text(out, "DIFFERENT at ", to_string(worst.layout), ".\n", describe(*first));
  if (worst.status() == Status::inconclusive) return out + inconclusive(worst);
  out += "IDENTICAL: with exact sums, every layout has the dense run's bits.\n";
  if (!sweep.contrast) return out;
  const TraceComparison& contrast = sweep.contrast->comparison;
  return text(out, "For contrast, the last row adds across ranks as real systems do: ",
              percent(contrast.differing, contrast.elements), " of its values differ.\n");
}

Json to_json(const RankUsage& usage) {
  return {{"parameter_bytes", usage.parameter_bytes}, {"optimizer_bytes", usage.optimizer_bytes},
          {"matmul_flops", usage.matmul_flops},       {"sent_bytes", usage.sent_bytes},
          {"exchanged_bytes", usage.exchanged_bytes}, {"peak_bytes", usage.peak_bytes}};
}

Json to_json(const FirstDifference& first) {
  Json object{{"step", first.step}, {"tensor", first.tensor}, {"rank", first.rank}};
  if (first.problem.empty()) {
    object.update({{"index", first.index},
                   {"dense", json_number(first.dense)},
                   {"sharded", json_number(first.sharded)},
                   {"ulps", first.ulps}});
  } else {
    object["problem"] = first.problem;
  }
  return object;
}

Json verdict_of(const CheckResult& result) {
  Json object{{"verdict", to_string(result.status())}, {"identical", result.identical()}};
  if (result.status() == Status::inconclusive) object["reason"] = result.gap;
  return object;
}

// The counts are totals over all steps, in which an element counts once however many ranks hold it.
// The layout has tp, dp, pp, sp, micro_batches, zero, reduction, cp, cp_order, ep, schedule and
// recompute.
Json to_json(const CheckResult& result) {
  const TraceComparison& comparison = result.comparison;
  Json object = verdict_of(result);
  object.update(
      {{"layout", layout_json(result.layout)},
       {"tensors", comparison.tensors},
       {"elements", comparison.elements},
       {"differing", comparison.differing},
       {"digest",
        {{"dense", comparison.dense_digest.hex()}, {"sharded", comparison.sharded_digest.hex()}}},
       {"loss", json_numbers(result.losses)},
       {"seconds", {{"dense", result.dense_seconds}, {"sharded", result.sharded_seconds}}},
       {"dense", to_json(result.dense)}});
  for (const RankUsage& rank : result.ranks) object["ranks"].push_back(to_json(rank));
  if (comparison.first) object["first"] = to_json(*comparison.first);
  return object;
}

Json to_json(const Sweep& sweep) {
  Json object = verdict_of(sweep.worst());
  for (const CheckResult& result : sweep.layouts) object["layouts"].push_back(to_json(result));
  if (sweep.contrast) object["contrast"] = to_json(*sweep.contrast);
  return object;
}

class CheckCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"check",
            "Check that sharded training is bitwise identical to unsharded (dense) training",
            "  goldshard check                          a sweep of layouts on a built-in model\n"
            "  goldshard check --tp 3 --sp --dp 2 --pp 2 --dtype bf16\n"
            "  goldshard check --tp 2 --reduction rounded    see what real systems change\n"
            "  goldshard check --model path/to/gpt2 --tp 4 --dp 2 --steps 2 --batch 2 --seq 64"};
  }

  void declare(Flags& flags) override { options_.declare(flags); }

  Exit run(const Flags& flags) override {
    const ScopedOpThreads threads(options_.threads);
    const Job job = options_.open(flags);
    // A sweep changes the number of ranks, which only threads can do.
    if (!gives_layout(flags) && options_.backend == "threads") return conclude(job, sweep(job));
    options_.require_memory(Workload::check, job, options_.layout);
    const std::optional<CheckResult> result = check_layout(job, options_.layout);
    return result ? conclude(job, *result) : Exit::success;
  }

 private:
  [[nodiscard]] std::optional<CheckResult> check_layout(const Job& job,
                                                        const Layout& layout) const {
    StatusLine status;
    const auto show = [&](std::int64_t done) {
      status.count(done, options_.steps, text("steps compared at ", to_string(layout)));
    };
    if (options_.backend == "threads") show(0);
    return check(job, layout, {options_.steps, options_.run_options(), show});
  }

  [[nodiscard]] Sweep sweep(const Job& job) const {
    std::vector<Layout> layouts{{.tp = 2},
                                {.tp = 3, .sequence_parallel = true},
                                {.dp = 4},
                                {.pp = 2, .micro_batches = 3},
                                {.tp = 2, .dp = 2, .pp = 2},
                                {.dp = 2,
                                 .zero = 3,
                                 .cp = 2,
                                 .ep = job.model.config.graph->experts > 0 ? 4 : 1,
                                 .recompute = true}};
    for (Layout& layout : layouts) {
      layout.tp =
          static_cast<int>(std::min<std::int64_t>(layout.tp, job.model.config.graph->heads));
      layout.reduction = options_.layout.reduction;
      options_.require_memory(Workload::check, job, layout);
    }
    const Layout contrast{.tp = layouts[0].tp, .dp = 2, .reduction = Reduction::rounded};
    // One head leaves tensor parallelism nothing to split.
    std::erase_if(layouts, [](const Layout& layout) { return layout.ranks() == 1; });
    Sweep result;
    for (const Layout& layout : layouts)
      result.layouts.push_back(check_layout(job, layout).value());
    if (options_.layout.reduction == Reduction::exact)
      result.contrast = check_layout(job, contrast);
    return result;
  }

  template <class Result>
  [[nodiscard]] Exit conclude(const Job& job, const Result& result) const {
    if (options_.json) {
      print_json(to_json(result));
    } else {
      const Shape batch = job.batches(0).input_ids.shape();
      std::cout << text(printable(options_.model), " in ", job.recipe.precision(), ": ",
                        options_.steps, options_.steps == 1 ? " step" : " steps", " of AdamW on ",
                        batch[0], " x ", batch[1], " tokens.\n", text_report(result));
    }
    return result.status() == Status::pass ? Exit::success : Exit::disagreement;
  }

  JobOptions options_;
};

}  // namespace

std::unique_ptr<Command> check_command() {
  return std::make_unique<CheckCommand>();
}

}  // namespace goldshard::cli
