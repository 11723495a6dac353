// The factors are bytes for each element, as test/python/evidence/memory_test.py measures them.
#include "judge/memory_estimate.hpp"

#include <algorithm>

#include <goldshard/core/threads.hpp>

#include "judge/ops/tiles.hpp"

namespace goldshard {
namespace {

// Of a shape such as "..., M, N". It is 0 unless the inputs give every size.
double elements_of(const std::string& pattern, const Letters& letters) {
  double count = 1;
  for (const std::string& letter : split_list(pattern))
    count *= letters.contains(letter) ? elements(letters.at(letter)) : 0;
  return count;
}

}  // namespace

double scores_at_once(double heads, double queries, double keys) {
  return std::min(queries * keys, std::max(48 * keys, 0x1p17)) *
         std::min<double>(heads, op_threads());
}

double estimate_op(const Op& op, const TensorSource& inputs, const OpSettings& settings,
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
    // The upstream gradient and mma's c have the result's shape, whether they are given or not.
    largest = std::max(largest, inputs.contains(input.name) ? elements(inputs.shapes.at(input.name))
                                                            : elements_of(input.shape, letters));
  }
  const bool is_scaled = op.name == "scaled_matmul";
  if (is_scaled) largest *= 2;  // There may be two codes to a byte.
  // Attention holds its mask, and a block of scores for each thread.
  const double block = scores_at_once(product("BH"), product("T"), product("S"));
  const double scores = 2 * product("TS") + (work == OpWork::judge ? 650 : 25) * block;
  const bool is_collective = letters.contains("R");
  // Each rank gathers a whole result, except that collectives pass theirs on without a copy.
  const int copies = !is_collective ? settings.ranks.value_or(1) : op.name == "all_gather" ? 4 : 1;
  const double backward = inputs.contains(upstream_name) ? 1.4 : 1;
  const double to_run = is_scaled                                             ? 64
                        : inputs.contains(upstream_name) || !op.codes.empty() ? 24
                                                                              : 8;
  const double to_judge = is_collective        ? 70
                          : has_plain_rows(op) ? 100
                          : op.codes.empty()   ? 160
                                               : 190;
  // A sum's result is small.
  double each = op.name == "sum" ? 4 : work == OpWork::run ? to_run : to_judge;
  // Experts work on a copy of a token for each of its slots. Without gradients, only one expert's
  // matrices are in f64 at a time.
  const double slots =
      product("Nk") * (product("D") + 2 * product("F")) * (work == OpWork::run ? 32 : 85);
  if (op.name == "experts" && !inputs.contains(upstream_name))
    each = work == OpWork::run ? 14 : 14 + 60 / std::max(product("E"), 1.0);
  // Ranks that split a product's K each estimate all of it.
  const double each_copy =
      4 * largest + 12 * std::max(product("MN"), elements_of("..., M, N", letters));
  const double messages = op.name == "all_to_all" ? product("RR") : 0;
  return program_bytes + backward * std::max(each * largest, slots) + scores +
         (copies - 1) * each_copy + 1024 * messages;
}

}  // namespace goldshard
