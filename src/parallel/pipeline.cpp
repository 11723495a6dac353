#include <goldshard/parallel/pipeline.hpp>

#include <goldshard/comm/collectives.hpp>

#include "autodiff/node.hpp"
#include "core/text.hpp"

namespace goldshard {

std::vector<Tensor> run_pipeline(const Group& stages, const StageForward& forward,
                                 const PipelineOptions& options) {
  if (options.micro_batches < 1)
    refuse("run_pipeline: needs at least 1 micro-batch, not ", options.micro_batches);
  const int stage = stages.rank();
  const bool is_last = stage + 1 == stages.size();

  struct InFlight {
    int number;
    std::optional<Variable> input;
    Variable output;
  };
  std::vector<InFlight> in_flight;
  const auto run_backward = [&] {
    for (; !in_flight.empty(); in_flight.pop_back()) {
      const auto& [number, input, output] = in_flight.back();
      const std::string tag = text("gradient of micro-batch ", number);
      const Tensor seed = is_last ? full(output.shape(), options.loss_gradient, output.dtype())
                                  : receive(stages, stage + 1, {.tag = tag});
      if (is_last) {
        backward(output, seed);
      } else if (Node::of(output)->needs_gradient) {  // A first stage may be frozen.
        backward_from_receiver(output, seed);
      }
      if (input) send(input->grad(), stages, stage - 1, {.tag = tag});
    }
  };

  std::vector<Tensor> losses;
  for (int number = 0; number < options.micro_batches; ++number) {
    const std::string tag = text("micro-batch ", number, " of ", options.micro_batches);
    std::optional<Variable> input;
    if (stage > 0) input.emplace(receive(stages, stage - 1, {.tag = tag}));
    in_flight.push_back({number, input, forward(number, input)});
    const Tensor output = in_flight.back().output.value();
    if (is_last) {
      losses.push_back(output);
    } else {
      send(output, stages, stage + 1, {.tag = tag});
    }
    if (!options.backward) in_flight.clear();
    if (stages.size() == 1) run_backward();  // Nobody is waiting, so free the activations now.
  }
  run_backward();
  return losses;
}

}  // namespace goldshard
