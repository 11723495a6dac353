// What `op --against` allows is an interface that no digest guards. So it is pinned here.

#include <array>
#include <set>

#include "cli/program.hpp"
#include "support/op_inputs.hpp"

namespace goldshard::test {
namespace {

constexpr std::array dtypes{DType::f32, DType::f16, DType::bf16};
constexpr double margin = 0.02;

// By command and output: the last element's allowance in each of `dtypes`. An output that is not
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
     {{"k.grad", {6.49e-7, 2.30e-4, 1.88e-3}},
      {"out", {1.62e-6, 6.73e-4, 5.41e-3}},
      {"q.grad", {1.01e-5, 3.16e-3, 2.57e-2}},
      {"v.grad", {6.55e-7, 1.73e-4, 1.39e-3}}}},
    {"attention --mask none",
     {{"k.grad", {1.38e-5, 4.01e-3, 3.28e-2}},
      {"out", {1.62e-6, 6.73e-4, 5.41e-3}},
      {"q.grad", {1.01e-5, 3.16e-3, 2.57e-2}},
      {"v.grad", {3.39e-6, 8.42e-4, 6.77e-3}}}},
    {"cos", {{"out", {2.68e-7, 4.40e-4, 3.52e-3}}}},
    {"cross_entropy",
     {{"logits.grad", {7.35e-8, 6.78e-6, 5.36e-5}}, {"out", {3.99e-6, 3.99e-6, 3.99e-6}}}},
    {"cross_entropy --label-smoothing 0.1",
     {{"logits.grad", {9.54e-8, 5.42e-6, 4.26e-5}}, {"out", {5.97e-6, 5.97e-6, 5.97e-6}}}},
    {"erf", {{"out", {6.18e-7, 2.32e-4, 1.86e-3}}}},
    {"exp", {{"out", {2.59e-7, 3.12e-4, 2.49e-3}}}},
    {"gelu", {{"out", {2.58e-7, 7.19e-5, 5.73e-4}}, {"x.grad", {2.36e-7, 2.75e-5, 2.18e-4}}}},
    {"gelu_tanh", {{"out", {2.76e-7, 7.19e-5, 5.73e-4}}, {"x.grad", {2.92e-7, 2.76e-5, 2.18e-4}}}},
    {"layer_norm",
     {{"bias.grad", {7.56e-6, 6.95e-4, 5.49e-3}},
      {"out", {2.47e-5, 8.33e-3, 6.68e-2}},
      {"weight.grad", {4.65e-5, 1.45e-2, 1.17e-1}},
      {"x.grad", {2.84e-5, 7.73e-3, 6.26e-2}}}},
    {"log", {{"out", {2.39e-7, 3.91e-4, 3.13e-3}}}},
    {"matmul",
     {{"a.grad", {1.29e-5, 1.16e-3, 9.20e-3}},
      {"b.grad", {2.27e-6, 1.10e-3, 8.73e-3}},
      {"bias.grad", {1.93e-6, 4.26e-5, 3.19e-4}},
      {"out", {1.30e-4, 3.46e-4, 1.82e-3}}}},
    {"matmul --ranks 3",
     {{"a.grad", {1.38e-5, 8.95e-3, 7.17e-2}},
      {"b.grad", {2.91e-6, 6.33e-3, 5.07e-2}},
      {"bias.grad", {1.93e-6, 4.26e-5, 3.19e-4}},
      {"out", {8.00e-5, 2.33e-2, 1.88e-1}}}},
    {"quantized_matmul",
     {{"out", {1.96e-4, 1.17e-1, 9.40e-1}}, {"x.grad", {1.21e-5, 1.94e-2, 1.57e-1}}}},
    {"reduce", {{"out", {1.75e-7, 1.43e-3, 1.15e-2}}}},
    {"reduce_scatter", {{"out", {6.32e-8, 5.18e-4, 4.15e-3}}}},
    {"rms_norm",
     {{"out", {1.57e-5, 5.86e-3, 4.69e-2}},
      {"weight.grad", {2.14e-5, 9.39e-3, 7.54e-2}},
      {"x.grad", {1.87e-5, 7.00e-3, 5.67e-2}}}},
    {"rotary", {{"out", {1.74e-7, 2.70e-4, 2.17e-3}}, {"x.grad", {8.09e-7, 1.28e-3, 1.03e-2}}}},
    {"sigmoid", {{"out", {2.91e-7, 1.91e-4, 1.52e-3}}, {"x.grad", {1.70e-7, 1.83e-4, 1.47e-3}}}},
    {"silu", {{"out", {1.72e-7, 8.56e-5, 6.84e-4}}, {"x.grad", {1.73e-7, 4.69e-5, 3.73e-4}}}},
    {"sin", {{"out", {1.29e-7, 2.12e-4, 1.70e-3}}}},
    {"softmax", {{"out", {4.36e-8, 5.63e-6, 4.44e-5}}, {"x.grad", {9.72e-8, 2.00e-5, 1.59e-4}}}},
    {"sqrt", {{"out", {2.00e-7, 3.27e-4, 2.62e-3}}}},
    {"sum", {{"out", {1.07e-5, 6.05e-4, 4.78e-3}}}},
    {"sum --ranks 3", {{"out", {4.66e-6, 9.10e-3, 7.31e-2}}}},
    {"tanh", {{"out", {6.02e-7, 2.06e-4, 1.65e-3}}}},
};

class Trial {
 public:
  Trial(const std::string& command, DType dtype)
      : run_(words("op " + command) + Arguments{"--in", scratch_ / "in"}) {
    write_safetensors(scratch_ / "in", inputs_for(find_op(run_[1]), dtype));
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

void check_allowances(const std::string& command, std::size_t column) {
  INFO(command, " in ", to_string(dtypes.at(column)));
  const Trial trial(command, dtypes.at(column));
  const auto pin = [&](const std::string& name) {
    return pins.contains(command) && pins.at(command).contains(name)
               ? pins.at(command).at(name).at(column)
               : 0;
  };
  // A result that is far too high reveals the true value.
  const auto far = trial.judged([](const std::string&, double value) { return value + 100; }, 1);
  const auto off_by = [&](double allowances) {
    return [&, allowances](const std::string& name, double) {
      const auto& worst = far.at(name).at("worst");
      return worst.at("kernel").get<double>() - worst.at("error").get<double>() +
             allowances * pin(name);
    };
  };
  for (const auto& [name, output] : far.items()) {
    const double allowance = output.at("worst").at("allowance");
    CHECK_MESSAGE(std::abs(allowance - pin(name)) <= margin * pin(name), name, ": ", allowance);
  }
  if (!pins.contains(command)) return;
  (void)trial.judged(off_by(1 - margin), 0);
  for (const auto& output : trial.judged(off_by(-1 - margin), 1))
    CHECK(output.at("beyond_allowance") == 1);
}

TEST_CASE("every op passes an error just inside its pinned allowance, and fails one just outside") {
  std::set<std::string> commands;
  for (const Op& op : all_ops()) commands.insert(op.name);
  for (const auto& [command, outputs] : pins) commands.insert(command);
  for (const std::string& command : commands) {
    for (std::size_t column = 0; column < dtypes.size(); ++column)
      check_allowances(command, column);
  }
}

}  // namespace
}  // namespace goldshard::test
