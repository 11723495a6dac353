// The factors are bytes for each element, as scripts/check_memory.py measures them.
#include "verify/memory_estimate.hpp"

#include <algorithm>
#include <set>

#include "verify/replay/step.hpp"

namespace goldshard {
namespace {

constexpr double program_bytes = 8 << 20;

double elements(const Shape& shape) {
  double count = 1;  // A product of two inputs' sizes may not fit an integer.
  for (const std::int64_t size : shape) count *= static_cast<double>(size);
  return count;
}

}  // namespace

double estimate_op(const Op& op, const SafetensorsReader& inputs, const OpSettings& settings,
                   OpWork work) {
  const Letters letters = bind_shapes(op, inputs);
  const auto product = [&](std::string_view names) {
    double count = 1;
    for (const char name : names)
      count *= letters.contains({name}) ? elements(letters.at({name})) : 0;
    return count;
  };
  double largest = std::max(product("MN"), product("NK"));
  for (const OpInput& input : op.inputs) {
    if (inputs.contains(input.name))
      largest = std::max(largest, elements(inputs.shape(input.name)));
  }
  const double all = largest + product("BHTS");  // Attention's scores.
  const bool is_collective = letters.contains("R");
  // Each rank gathers a whole result, except that collectives pass theirs on without a copy.
  const int copies = !is_collective ? settings.ranks.value_or(1) : op.name == "all_gather" ? 4 : 1;
  const double backward = inputs.contains(upstream_name) ? 1.4 : 1;
  const double judging = op.bytes_to_judge;
  const double each = work == OpWork::judge ? judging : 4 + judging / 16;
  // Ranks that split a product's K each estimate all of it.
  const double each_copy = 4 * largest + 12 * product("MN");
  const double messages = op.name == "all_to_all" ? product("RR") : 0;
  return program_bytes + backward * each * all + (copies - 1) * each_copy + 1024 * messages;
}

double estimate_comparison(const Comparison& stock, const ModelConfig& config) {
  const std::set<std::string> missing(stock.missing.begin(), stock.missing.end());
  double largest = 0;
  double weights = 0;
  double activations = 0;
  double undumped = 0;
  double scores = 0;
  for (const auto& [name, dtype, shape, slices] : stock.manifest.tensors) {
    const std::optional<std::string> parameter = replay::parameter_of(name);
    largest = std::max(largest, elements(shape));
    if (parameter == name) weights += elements(shape);
    if (!parameter) activations += elements(shape);
    if (!parameter && missing.contains(name)) undumped += elements(shape);
    if (name == "input_ids")
      scores = elements({config.graph->heads, shape.back()}) * elements(shape);
  }
  if (stock.exact) return program_bytes + 35 * largest;
  // The replay keeps four noisy samples of what was not dumped.
  const double one_op = std::max((35 + 20 * undumped / activations) * largest, 80 * scores);
  return program_bytes + one_op + 5 * std::max(weights - 2 * largest, 0.0) + 2 * activations +
         4 * undumped;
}

}  // namespace goldshard
