// What `op --against` allows is an interface that no digest guards. So it is pinned here.

#include <array>
#include <set>

#include "cli/program.hpp"
#include "support/op_inputs.hpp"

namespace goldshard::test {
namespace {

constexpr std::array dtypes{DType::f32, DType::f16, DType::bf16};
constexpr double margin = 0.02;
constexpr const char* with_sinks = " with sinks";

// By command and output: the last element's tolerance in each of `dtypes`. An output that is not
// listed must be exact.
using Pins = std::map<std::string, std::map<std::string, std::array<double, 3>>>;
const Pins pins{
    {"adamw",
     {{"exp_avg", {3.89e-7, 3.89e-7, 3.90e-7}},
      {"exp_avg_sq", {2.47e-7, 2.47e-7, 2.47e-7}},
      {"out", {9.39e-8, 1.19e-4, 9.54e-4}}}},
    {"all_reduce", {{"out", {1.75e-7, 1.43e-3, 1.15e-2}}}},
    {"all_reduce --reduce avg", {{"out", {1.57e-7, 6.40e-4, 5.15e-3}}}},
    {"all_reduce --reduce prod", {{"out", {5.96e-9, 1.23e-5, 9.88e-5}}}},
    {"attention",
     {{"k.grad", {8.80e-8, 1.32e-4, 1.07e-3}},
      {"out", {4.74e-7, 7.77e-4, 6.26e-3}},
      {"q.grad", {1.06e-6, 1.61e-3, 1.29e-2}},
      {"v.grad", {1.63e-7, 2.18e-4, 1.77e-3}}}},
    {"attention --mask none",
     {{"k.grad", {7.95e-7, 1.26e-3, 1.01e-2}},
      {"out", {4.74e-7, 7.77e-4, 6.26e-3}},
      {"q.grad", {1.06e-6, 1.61e-3, 1.29e-2}},
      {"v.grad", {5.57e-7, 7.13e-4, 5.75e-3}}}},
    {"attention with sinks",
     {{"k.grad", {8.10e-8, 1.20e-4, 9.76e-4}},
      {"out", {4.53e-7, 7.25e-4, 5.84e-3}},
      {"q.grad", {9.92e-7, 1.48e-3, 1.23e-2}},
      {"sinks.grad", {3.68e-6, 1.96e-3, 1.58e-2}},
      {"v.grad", {1.52e-7, 2.01e-4, 1.63e-3}}}},
    {"cos", {{"out", {2.68e-7, 4.40e-4, 3.52e-3}}}},
    {"cross_entropy",
     {{"logits.grad", {5.25e-8, 8.22e-5, 6.74e-4}}, {"out", {2.60e-6, 2.60e-6, 2.61e-6}}}},
    {"cross_entropy --label-smoothing 0.1",
     {{"logits.grad", {5.43e-8, 8.37e-5, 6.81e-4}}, {"out", {3.41e-6, 3.41e-6, 3.42e-6}}}},
    {"embedding", {{"weight.grad", {2.70e-6, 1.30e-3, 1.03e-2}}}},
    {"erf", {{"out", {6.18e-7, 2.32e-4, 1.86e-3}}}},
    {"exp", {{"out", {2.59e-7, 3.12e-4, 2.49e-3}}}},
    {"experts",
     {{"down.grad", {2.74e-5, 2.63e-2, 2.12e-1}},
      {"gate_up.grad", {5.10e-6, 5.80e-3, 4.65e-2}},
      {"out", {1.89e-4, 3.56e-1, 2.85e0}},
      {"weights.grad", {3.70e-4, 5.35e-1, 4.27e0}},
      {"x.grad", {3.43e-4, 5.15e-1, 4.14e0}}}},
    {"gelu", {{"out", {2.76e-7, 2.25e-4, 1.75e-3}}, {"x.grad", {2.39e-7, 2.72e-4, 2.18e-3}}}},
    {"gelu_tanh", {{"out", {2.98e-7, 2.75e-4, 2.22e-3}}, {"x.grad", {2.53e-7, 2.91e-4, 2.34e-3}}}},
    {"grouped_matmul",
     {{"a.grad", {2.84e-6, 3.37e-4, 2.61e-3}},
      {"b.grad", {5.25e-7, 1.44e-4, 1.14e-3}},
      {"out", {1.91e-5, 3.35e-3, 2.58e-2}}}},
    {"layer_norm",
     {{"bias.grad", {1.51e-6, 6.95e-4, 5.49e-3}},
      {"out", {1.19e-5, 1.87e-2, 1.50e-1}},
      {"weight.grad", {8.50e-6, 1.24e-2, 9.98e-2}},
      {"x.grad", {5.38e-6, 8.67e-3, 6.99e-2}}}},
    {"log", {{"out", {2.39e-7, 3.91e-4, 3.13e-3}}}},
    {"matmul",
     {{"a.grad", {2.99e-6, 1.16e-3, 9.20e-3}},
      {"b.grad", {1.88e-6, 1.09e-3, 8.73e-3}},
      {"bias.grad", {9.56e-7, 4.26e-5, 3.19e-4}},
      {"out", {1.28e-5, 3.46e-4, 1.82e-3}}}},
    {"matmul --ranks 3",
     {{"a.grad", {3.07e-6, 6.75e-3, 5.41e-2}},
      {"b.grad", {1.96e-6, 5.59e-3, 4.47e-2}},
      {"bias.grad", {9.56e-7, 4.26e-5, 3.19e-4}},
      {"out", {7.81e-6, 1.75e-2, 1.40e-1}}}},
    {"quantized_matmul",
     {{"out", {1.93e-5, 3.79e-2, 3.04e-1}}, {"x.grad", {4.30e-6, 1.42e-2, 1.14e-1}}}},
    {"reduce", {{"out", {1.75e-7, 1.43e-3, 1.15e-2}}}},
    {"reduce_scatter", {{"out", {6.32e-8, 5.18e-4, 4.15e-3}}}},
    {"rms_norm",
     {{"out", {1.09e-5, 1.32e-2, 1.07e-1}},
      {"weight.grad", {6.02e-6, 8.16e-3, 6.55e-2}},
      {"x.grad", {5.07e-6, 7.80e-3, 6.28e-2}}}},
    {"rotary", {{"out", {1.74e-7, 2.70e-4, 2.17e-3}}, {"x.grad", {8.09e-7, 1.28e-3, 1.03e-2}}}},
    {"rotary --pairs interleaved",
     {{"out", {1.67e-7, 2.70e-4, 2.16e-3}}, {"x.grad", {8.07e-7, 1.28e-3, 1.03e-2}}}},
    {"sigmoid", {{"out", {5.67e-7, 4.97e-4, 4.00e-3}}, {"x.grad", {1.91e-7, 2.45e-4, 1.97e-3}}}},
    {"silu", {{"out", {3.07e-7, 3.09e-4, 2.49e-3}}, {"x.grad", {2.65e-7, 3.37e-4, 2.70e-3}}}},
    {"sin", {{"out", {1.29e-7, 2.12e-4, 1.70e-3}}}},
    {"softmax", {{"out", {3.48e-8, 4.13e-5, 3.33e-4}}, {"x.grad", {1.17e-8, 1.96e-5, 1.57e-4}}}},
    {"softplus", {{"out", {6.03e-7, 9.21e-4, 7.40e-3}}, {"x.grad", {2.31e-7, 2.33e-4, 1.87e-3}}}},
    {"sqrt", {{"out", {2.00e-7, 3.27e-4, 2.62e-3}}}},
    {"sum", {{"out", {2.12e-6, 6.05e-4, 4.78e-3}}}},
    {"sum --ranks 3", {{"out", {2.59e-6, 9.10e-3, 7.31e-2}}}},
    {"swiglu",
     {{"gate.grad", {1.45e-6, 2.39e-3, 1.92e-2}},
      {"out", {4.29e-6, 6.16e-3, 4.96e-2}},
      {"up.grad", {6.95e-7, 9.98e-4, 8.00e-3}}}},
    {"tanh", {{"out", {6.02e-7, 2.06e-4, 1.65e-3}}}},
};

class Trial {
 public:
  Trial(const std::string& command, DType dtype)
      : run_(words("op " + command.substr(0, command.find(with_sinks))) +
             Arguments{"--in", scratch_ / "in"}) {
    NamedTensors inputs = inputs_for(find_op(run_[1]), dtype);
    if (command.ends_with(with_sinks))
      inputs["sinks"] = cast(normal({4}, {.name = "sinks"}), dtype);
    write_safetensors(scratch_ / "in", inputs);
    run_json(run_ + Arguments{"--out", scratch_ / "out"});
    reference_ = read_safetensors(scratch_ / "out");
  }

  // The verdict on each output, once `last(name, value)` has taken the place of its last element.
  [[nodiscard]] nlohmann::json judged(const std::function<double(const std::string&, double)>& last,
                                      int status) const {
    NamedTensors kernel;
    for (const auto& [name, value] : reference_) {
      std::vector<double> values = value.to_vector();
      values.back() = last(name, values.back());
      kernel[name] =
          Tensor(value.shape(), values, is_float(value.dtype()) ? DType::f64 : DType::i64);
    }
    write_safetensors(scratch_ / "kernel", kernel);
    return run_json(run_ + Arguments{"--against", scratch_ / "kernel"}, status).at("compared");
  }

 private:
  ScratchFolder scratch_;
  Arguments run_;
  NamedTensors reference_;
};

void check_tolerances(const std::string& command, std::size_t column) {
  INFO(command, " in ", to_string(dtypes.at(column)));
  const Trial trial(command, dtypes.at(column));
  const auto pin = [&](const std::string& name) {
    return pins.contains(command) && pins.at(command).contains(name)
               ? pins.at(command).at(name).at(column)
               : 0;
  };
  // A result that is far too high reveals the true value.
  const auto far = trial.judged([](const std::string&, double value) { return value + 100; }, 1);
  const auto off_by = [&](double tolerances) {
    return [&, tolerances](const std::string& name, double) {
      const auto& worst = far.at(name).at("worst");
      return worst.at("kernel").get<double>() - worst.at("error").get<double>() +
             tolerances * pin(name);
    };
  };
  for (const auto& output : far.items()) {
    const std::string& name = output.key();
    const double tolerance = output.value().at("worst").at("allowance");
    CHECK_MESSAGE(std::abs(tolerance - pin(name)) <= margin * pin(name), name, ": ", tolerance);
  }
  if (!pins.contains(command)) return;
  // Among so few elements, one that is at its limit nearly fails the one-sided test too.
  (void)trial.judged(off_by(1 - 1.5 * margin), 0);
  const auto beyond = trial.judged(off_by(-1 - margin), 1);
  for (const auto& [name, tolerances] : pins.at(command))
    CHECK(beyond.at(name).at("beyond_allowance") == 1);
}

TEST_CASE("every op passes an error just inside its pinned tolerance, and fails one just outside") {
  std::set<std::string> commands;
  for (const Op& op : ordinary_ops()) commands.insert(op.name);
  for (const auto& [command, outputs] : pins) commands.insert(command);
  for (const std::string& command : commands) {
    for (std::size_t column = 0; column < dtypes.size(); ++column)
      check_tolerances(command, column);
  }
}

}  // namespace
}  // namespace goldshard::test
