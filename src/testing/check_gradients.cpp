#include <goldshard/testing/check_gradients.hpp>

#include <algorithm>
#include <cmath>
#include <ostream>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"

namespace goldshard {

std::ostream& operator<<(std::ostream& out, const GradientCheck& check) {
  if (check.status == Status::inconclusive) return out << "inconclusive: " << check.worst;
  return out << (check.passed ? "gradients agree; at worst, " : "gradients differ: ")
             << check.worst;
}

GradientCheck check_gradients(const std::function<Variable(const std::vector<Variable>&)>& function,
                              const std::vector<Tensor>& inputs,
                              const GradientCheckOptions& options) {
  std::vector<Variable> variables;
  variables.reserve(inputs.size());
  for (const Tensor& input : inputs) variables.emplace_back(cast(input, DType::f64));
  const Variable output = function(variables);
  if (output.dtype() != DType::f64)
    refuse("check_gradients: the function must keep its inputs' f64, but returned ",
           output.dtype());
  const Tensor weights = cast(normal(output.shape(), {.name = "check_gradients"}), DType::f64);
  backward(output, weights);

  const auto loss_after_nudge = [&](std::size_t input, std::int64_t index, double step) {
    std::vector<double> values = variables[input].value().to_vector();
    values[index] += step;
    std::vector<Variable> nudged = variables;
    nudged[input] = Variable(Tensor::from_vector(variables[input].shape(), values));
    return sum(function(nudged).value() * weights).item();
  };

  // A difference below this is only the rounding of the loss.
  const double noise = 1e-15 * sum(abs(output.value() * weights)).item() / std::abs(options.step);
  std::string worst;
  std::string gap;
  double largest = -1;
  for (std::size_t input = 0; input < variables.size(); ++input) {
    const std::vector<double> computed = variables[input].grad().to_vector();
    double size = 0;
    for (std::int64_t i = 0; i < std::ssize(computed); ++i) {
      const double measured =
          (loss_after_nudge(input, i, options.step) - loss_after_nudge(input, i, -options.step)) /
          (2 * options.step);
      const double relative = std::abs(computed[i] - measured) / std::max(1.0, std::abs(measured));
      const double error = std::isnan(relative) ? HUGE_VAL : relative;
      size = std::max(size, std::abs(measured));
      if (error <= largest) continue;
      largest = error;
      worst = text("element ", coordinates(inputs[input].shape(), i), " of input ", input, " has ",
                   computed[i], " by backward and ", measured, " by differences");
    }
    if (size > noise && 0.05 * size <= options.tolerance * std::max(1.0, size)) {
      gap = text("the gradient of input ", input, " is at most ", size,
                 ", so an error of 5% would pass; scale the function up, or lower the tolerance");
    }
  }
  if (largest < 0) refuse("check_gradients: the inputs have no elements to check");
  const Status status = status_of(!(largest <= options.tolerance), !gap.empty());
  return {status == Status::pass, status == Status::inconclusive ? gap : worst, status};
}

}  // namespace goldshard
