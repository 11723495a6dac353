#include <goldshard/parallel/pipeline.hpp>

#include <deque>
#include <utility>

#include <goldshard/comm/collectives.hpp>

#include "autodiff/node.hpp"
#include "core/text.hpp"

namespace goldshard {

namespace {

// A send waits for its receiver, so two stages that both have something for the other must swap.
// A send is therefore held back until this stage's next receive, or its next computation.
class Neighbours {
 public:
  explicit Neighbours(const Group& stages) : stages_(stages) {}

  void post(const Tensor& x, int to, const std::string& tag) { held_ = {x, to, tag}; }

  void flush() {
    if (const auto held = std::exchange(held_, std::nullopt))
      send(held->value, stages_, held->to, {held->tag});
  }

  [[nodiscard]] Tensor take(int from, const std::string& tag) {
    if (held_ && held_->to != from) flush();
    const auto held = std::exchange(held_, std::nullopt);
    return held ? send_receive(held->value, stages_, from, from, {held->tag}, {tag})
                : receive(stages_, from, {tag});
  }

 private:
  struct Parcel {
    Tensor value;
    int to;
    std::string tag;
  };

  const Group& stages_;
  std::optional<Parcel> held_;
};

}  // namespace

std::vector<Tensor> run_pipeline(const Group& stages, const StageForward& forward,
                                 const PipelineOptions& options) {
  if (options.micro_batches < 1)
    refuse("run_pipeline: needs at least 1 micro-batch, not ", options.micro_batches);
  const int frozen = options.frozen_stages;
  if (frozen < 0 || frozen >= stages.size())
    refuse("run_pipeline: frozen_stages must be from 0 to ", stages.size() - 1, ", not ", frozen);
  const int stage = stages.rank();
  const bool is_last = stage + 1 == stages.size();
  // With one stage nobody is waiting, so the activations are freed at once.
  const bool takes_turns = options.schedule != Schedule::gpipe || stages.size() == 1;

  struct InFlight {
    int number;
    std::optional<Variable> input;
    Variable output;
  };
  std::deque<InFlight> in_flight;
  std::vector<Tensor> losses;
  Neighbours neighbours(stages);

  const auto run_forward = [&](int number) {
    const std::string tag = text("micro-batch ", number, " of ", options.micro_batches);
    std::optional<Variable> input;
    if (stage > 0) {
      const Tensor arrived = neighbours.take(stage - 1, tag);
      input = stage > frozen ? Variable(arrived) : constant(arrived);
    }
    neighbours.flush();
    const Variable output = forward(number, input);
    if (stage < frozen && Node::of(output)->needs_gradient) {
      refuse("run_pipeline: frozen_stages is ", frozen, ", but the result of stage ", stage,
             " needs a gradient; freeze its parameters");
    }
    if (options.backward && stage >= frozen)
      in_flight.insert(takes_turns ? in_flight.end() : in_flight.begin(), {number, input, output});
    if (is_last) losses.push_back(output.value());
    if (!is_last) neighbours.post(output.value(), stage + 1, tag);
  };
  const auto run_backward = [&] {
    const auto& [number, input, output] = in_flight.front();
    const std::string tag = text("gradient of micro-batch ", number);
    const Tensor seed = is_last ? full(output.shape(), options.loss_gradient, output.dtype())
                                : neighbours.take(stage + 1, tag);
    neighbours.flush();
    // A first stage may be frozen.
    if (is_last || Node::of(output)->needs_gradient) backward_in_stage(output, seed, stages);
    if (stage > frozen) neighbours.post(input->grad(), stage - 1, tag);
    in_flight.pop_front();
  };

  for (int number = 0; number < options.micro_batches; ++number) {
    run_forward(number);
    if (takes_turns && std::ssize(in_flight) == stages.size() - stage) run_backward();
  }
  if (!takes_turns) neighbours.flush();
  while (!in_flight.empty()) run_backward();
  neighbours.flush();
  return losses;
}

}  // namespace goldshard
