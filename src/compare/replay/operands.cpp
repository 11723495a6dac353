// The operands of a linear layer under --linear-format.

#include "compare/replay/operands.hpp"

#include <cmath>
#include <string>
#include <vector>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "nn/block_steps.hpp"
#include "parallel/low_precision.hpp"

namespace goldshard::replay {
namespace {

struct Quantizer {
  BlockFormat format;
  ScaleRule rule;
  /// A layer gets its operand times `scale`, in `dtype`. Under autocast a dump has more digits.
  DType dtype;
  double scale;
  /// Whether blocks run along the axis before the last.
  bool is_transposed;
  bool is_by_sequence = true;

  // Of a matrix, or of one for each sequence.
  Tensor operator()(const Tensor& operand) const {
    // The run did not overflow, but a noisy sample of it may.
    const Tensor given = cast(saturating_cast(times(operand, scale), dtype), DType::f32);
    const Tensor x = is_transposed ? transpose(given) : given;
    BlockOptions options{rule};
    if (format != BlockFormat::mxfp8 && format != BlockFormat::mxfp4) {
      const Tensor each = unsqueeze(unsqueeze(maximum(max(max(abs(x), -1), -1), 0), -1), -1);
      options.amax = is_by_sequence ? each : max(each, 0);
    }
    const Tensor values = training_values(block_quantize(x, format, options), options) / scale;
    return is_transposed ? transpose(values) : values;
  }
};

// The ranks along `ranks` share out the operand's `axis`: its `features`, or else its positions.
Mistake in_shards(const Quantizer& right, Axis ranks, int axis,
                  const graph::Features& features = {}) {
  const bool by_features = ranks == Axis::tensor;
  const auto compute = [=](const OpCall& in) {
    const Tensor& x = in["x"];
    const Layout& layout = in.placement.rank.layout;
    std::vector<Shard> shards;
    for (int index = 0; index < layout.size(ranks); ++index) {
      const int rank = in.placement.rank.peer(ranks, index).rank;
      const Slice part = Slice(x.shape()).with(
          axis, by_features ? features.held(layout, rank) : layout.queries(rank, x.size(1)));
      shards.push_back({right(slice(x, part)), part});
    }
    return assemble(shards);
  };
  return own_mistake(cause::local_statistic,
                     text("each ", by_features ? "tensor" : "context",
                          " rank takes maxima and counts blocks in its own shard"),
                     compute);
}

std::vector<Mistake> usual_mistakes(const Quantizer& right, LinearOperand operand) {
  Mistakes all{own_mistake(cause::not_quantized, "a linear layer's operands are not quantized",
                           [](const OpCall& in) { return cast(in["x"], DType::f32); })};
  const auto add = [&](const char* cause, const std::string& claim, const auto& change) {
    Quantizer wrong = right;
    change(wrong);
    all.push_back(own_mistake(cause, claim, [=](const OpCall& in) { return wrong(in["x"]); }));
  };
  if (operand != LinearOperand::weight) {
    add(cause::scale_rule, "a tensor's scale is that of the whole batch, and not of each sequence",
        [](Quantizer& q) { q.is_by_sequence = false; });
  }
  if (block_length(right.format) == 1) return all;
  const bool is_ocp = right.rule == ScaleRule::ocp;
  add(cause::scale_rule, text("the scales follow --scale-rule ", is_ocp ? "nvidia" : "ocp"),
      [=](Quantizer& q) { q.rule = is_ocp ? ScaleRule::nvidia : ScaleRule::ocp; });
  const char* name = operand == LinearOperand::input    ? "the input"
                     : operand == LinearOperand::weight ? "the weight"
                                                        : "the output's gradient";
  for (const char* whose : {name, "both operands"}) {
    add(cause::block_axis, text("the blocks of ", whose, " do not run along the summed axis"),
        [](Quantizer& q) { q.is_transposed = !q.is_transposed; });
  }
  return all;
}

}  // namespace

NodeId operand_of(Step& step, const graph::Call& layer, NodeId value, LinearOperand operand,
                  int summed) {
  const Recipe& recipe = step.setting.recipe;
  if (!recipe.linear_format || !step.model.is_linear_in_block(layer)) return value;
  const double scale = operand == LinearOperand::gradient ? recipe.loss_scale.value_or(1) : 1;
  const Quantizer right{block_format(*recipe.linear_format, operand), recipe.scale_rule,
                        recipe.dtype, scale, summed == -2};
  // Noise moves a value to the next code only from near a tie, where it is half a step from both.
  const auto step_size = [](const OpCall& in, const Tensor& codes) {
    return pointwise([](double code, double x) { return 2 * std::abs(code - x); }, codes, in["x"]);
  };
  Node node = own_node(
      {{"x", value}}, [=](const OpCall& in) { return right(in["x"]); }, step_size);
  node.mistakes = usual_mistakes(right, operand);
  node.only_amplifies = true;
  const graph::Weight& weight = step.model.weight(layer.weights[0]);
  const bool is_weight = operand == LinearOperand::weight;
  if (step.setting.layout.tp > 1 &&
      (is_weight || layer.is<graph::Row>() == (operand == LinearOperand::input)))
    node.mistakes.push_back(
        in_shards(right, Axis::tensor, is_weight ? weight.axis : 2, weight.features));
  if (step.setting.layout.cp > 1 && !is_weight)
    node.mistakes.push_back(in_shards(right, Axis::context, 1));
  return step.add(node);
}

}  // namespace goldshard::replay
