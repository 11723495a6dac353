#include "cli/train_report.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "cli/json_output.hpp"
#include "cli/terminal.hpp"
#include "core/text.hpp"

namespace goldshard::cli {
namespace {

double mean_seconds(std::span<const TrainedStep> steps) {
  double total = 0;
  for (const TrainedStep& step : steps) total += step.seconds;
  return total / static_cast<double>(steps.size());
}

std::string speed(const TrainPlan& plan, double seconds_per_step) {
  return with_commas(std::llround(static_cast<double>(plan.tokens_per_step) / seconds_per_step)) +
         " tokens/s";
}

// The first step, the last, and about ten round numbers between them.
std::string loss_table(const Training& training) {
  const std::int64_t count = std::ssize(training.steps);
  std::int64_t stride = 1;
  for (int i = 0; count / stride > 12; ++i) stride = i % 3 == 1 ? stride * 5 / 2 : stride * 2;
  std::vector<Row> rows{{"step", "loss", "grad norm"}};
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t number = training.first_step + i + 1;
    if (i != 0 && i != count - 1 && number % stride != 0) continue;
    const StepResult& result = training.steps[i].result;
    rows.push_back({with_commas(number), fixed(result.loss, 4),
                    result.skipped ? "overflow" : fixed(result.grad_norm, 4)});
  }
  return table(rows, "rrr");
}

std::int64_t skipped_steps(const Training& training) {
  return std::count_if(training.steps.begin(), training.steps.end(),
                       [](const TrainedStep& step) { return step.result.skipped; });
}

}  // namespace

std::string progress_line(const Training& training, const TrainPlan& plan) {
  constexpr std::size_t cells = 20;
  constexpr std::size_t recent = 20;
  const double seconds =
      mean_seconds(std::span(training.steps).last(std::min(recent, training.steps.size())));
  const auto done = static_cast<double>(training.steps_done());
  const auto all = static_cast<double>(plan.steps);
  const auto filled = static_cast<std::size_t>(cells * done / all);
  return text("[", std::string(filled, '#'), std::string(cells - filled, '.'), "] ",
              training.steps_done(), "/", plan.steps, "  loss ",
              fixed(training.steps.back().result.loss, 4), "  ", speed(plan, seconds), "  ",
              duration(seconds * (all - done)), " left");
}

std::string report(const Training& training, const TrainPlan& plan) {
  std::string out;
  if (training.steps.empty()) {
    out += text("No step was run; ", training.first_step, " were done before.\n");
  } else {
    const double seconds = mean_seconds(training.steps);
    out += text("\n", loss_table(training), "\nTook ",
                duration(seconds * static_cast<double>(training.steps.size())), ", at ",
                speed(plan, seconds), ".\n");
  }
  if (const std::int64_t skipped = skipped_steps(training); skipped > 0) {
    out += text("Steps skipped for an overflow: ", skipped, ". The loss scale is now ",
                training.loss_scale, ".\n");
  }
  if (training.steps_done() < plan.steps) {
    out += text(training.diverged ? "Stopped" : "Interrupted", " after step ",
                training.steps_done(), " of ", plan.steps, ".\n");
  }
  out += text("Digest of the weights and optimizer state: ", training.digest.hex(), "\n");
  if (!training.saved.empty()) out += text("Saved to ", printable(training.saved.string()), "\n");
  if (!training.diverged) return out;
  return text(out, "The run has diverged: its loss, gradients or weights are not finite. ",
              "Try a lower --lr, or a wider --dtype.\n",
              training.saved.empty() ? "" : "Its last state has replaced no checkpoint.\n");
}

void print_json(const Training& training, const TrainPlan& plan) {
  std::vector<double> losses;
  std::vector<double> norms;
  std::vector<double> seconds;
  for (const TrainedStep& step : training.steps) {
    losses.push_back(step.result.loss);
    norms.push_back(step.result.grad_norm);
    seconds.push_back(step.seconds);
  }
  print_json(Json{{"first_step", training.first_step},
                  {"step", training.steps_done()},
                  {"interrupted", training.steps_done() < plan.steps},
                  {"diverged", training.diverged},
                  {"saved", training.saved.empty() ? Json() : Json(training.saved.string())},
                  {"loss", json_numbers(losses)},
                  {"grad_norm", json_numbers(norms)},
                  {"step_seconds", seconds},
                  {"skipped", skipped_steps(training)},
                  {"loss_scale", training.loss_scale},
                  {"digest", training.digest.hex()}});
}

}  // namespace goldshard::cli
