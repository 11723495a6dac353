#include "judge/ops/op.hpp"

#include <cmath>

#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/rounding.hpp"
#include "core/text.hpp"
#include "judge/bounds/rules.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard {
namespace {

// Whether `shape` fits `pattern`, whose letters keep the sizes that they have stood for so far.
bool fits(Letters& bound, const std::string& pattern, const Shape& shape) {
  if (pattern == "*") return true;
  if (pattern.starts_with("(...), ")) {
    const std::string rest = pattern.substr(pattern.find(' ') + 1);
    return fits(bound, rest, shape) || fits(bound, "..., " + rest, shape);
  }
  const std::vector<std::string> letters = split_list(pattern);
  const std::int64_t run = std::ssize(shape) - std::ssize(letters) + 1;
  if (pattern.find("...") == std::string::npos ? run != 1 : run < 0) return false;

  auto next = shape.begin();
  for (const std::string& letter : letters) {
    const Shape sizes(next, next + (letter == "..." ? run : 1));
    next += std::ssize(sizes);
    if (bound.emplace(letter, sizes).first->second != sizes) return false;
  }
  return true;
}

void check_kind(const Op& op, const OpInput& input, const Tensor& value) {
  const DType dtype = value.dtype();
  if (input.kind == OpInput::Kind::real && !is_working_float(dtype)) {
    refuse(op.name, ": ", input.name, " is ", describe(value), ", but must be f32, f16 or bf16; ",
           "convert it first");
  }
  if (input.kind == OpInput::Kind::integer && !is_integer(dtype)) {
    refuse(op.name, ": ", input.name, " is ", describe(value), ", but must hold integers");
  }
}

int count_ranks(const Op& op, const Letters& letters, std::optional<int> given) {
  if (!letters.contains("R")) return given.value_or(1);
  const std::int64_t rows = letters.at("R")[0];
  if (rows < 1 || rows > max_op_ranks) {
    refuse(op.name, ": x needs a row for each of 1 to ", max_op_ranks, " ranks, but has ", rows);
  }
  if (given && *given != rows) {
    refuse(op.name, ": x has a row for each of ", rows, " ranks, but --ranks is ", *given);
  }
  return static_cast<int>(rows);
}

Op with_heads_first(Op op) {
  for (OpInput& input : op.inputs) {
    if (input.shape.starts_with("B, T, H, ")) input.shape = text("B, H, T, ", input.shape.back());
    if (input.shape.starts_with("B, S, KV, ")) input.shape = text("B, KV, S, ", input.shape.back());
  }
  return op;
}

// Ops that only move values would otherwise pass on the sign and payload of the user's NaNs.
Tensor with_canonical_nans(const Tensor& x) {
  return is_float(x.dtype()) && arrays::has_nan(x) ? select(equal(x, x), x, std::nan("")) : x;
}

}  // namespace

OpCall OpCall::in_f32() const {
  OpCall call = *this;
  call.dtype = DType::f32;
  call.ranks = 1;
  for (auto& [name, x] : call.inputs) x = is_float(x.dtype()) ? cast(x, DType::f32) : x;
  return call;
}

Tensor OpCall::probed(const Tensor& x) const {
  return is_probe ? slice(x, 0, {0, (x.size(0) + 31) / 32}) : x;
}

// In f32, a formula's own operations round four times as coarsely.
Bounded OpCall::operand(const std::string& name) const {
  const DType run = placement.dtype.value_or(DType::f32);
  return run == DType::f32 ? as_given(name) : stored(as_given(name), run);
}

Bounded OpCall::as_given(const std::string& name) const {
  Bounded x(inputs.at(name));
  const auto stddev = placement.stddevs.find(name);
  if (stddev == placement.stddevs.end() || !any(not_equal(stddev->second, 0))) return x;
  const Tensor sizes = contiguous(broadcast_to(cast(stddev->second, DType::f32), x.shape()));
  return {x.shape(), [all = x.numbers(), more = data_of<float>(sizes)](std::int64_t i) {
            return with_errors(all[i], {0, 8.0 * more[i], double{more[i]} * more[i]});
          }};
}

const std::vector<Op>& all_ops() {
  static const std::vector<Op> ops = [] {
    std::vector<Op> joined;
    for (const std::vector<Op>& list :
         {product_ops(), elementary_ops(), collective_ops(), activation_ops(), norm_ops(),
          rotary_ops(), attention_ops(),
          std::vector{grouped_matmul_op(), experts_op(), embedding_op(), cross_entropy_op(),
                      adamw_op()}}) {
      joined.insert(joined.end(), list.begin(), list.end());
    }
    return joined;
  }();
  return ops;
}

Op find_op(const std::string& name, const OpSettings& settings) {
  std::string names;
  for (const Op& op : all_ops()) {
    if (op.name == name) return settings.heads_first ? with_heads_first(op) : op;
    names += (names.empty() ? "" : ", ") + op.name;
  }
  refuse("there is no op \"", name, "\"; the ops are ", names);
}

std::string describe_inputs(const Op& op) {
  std::string out;
  for (const OpInput& input : op.inputs) {
    out += text(out.empty() ? "" : ", ", input.optional ? "optional " : "", input.name,
                input.shape == "*" ? "" : " [" + input.shape + "]");
  }
  return out;
}

Letters bind_shapes(const Op& op, const TensorSource& source) {
  Letters letters;
  std::string found;
  for (const OpInput& input : op.inputs) {
    if (!source.contains(input.name)) {
      if (input.optional) continue;
      refuse_absent(source.name, input.name, names_in(source.shapes));
    }
    const Shape& shape = source.shapes.at(input.name);
    found += text(found.empty() ? "" : ", ", input.name, " ", shape);
    if (fits(letters, input.shape, shape)) continue;
    refuse(op.name, " takes ", describe_inputs(op), ", but ", source.name, " has ", found);
  }
  return letters;
}

OpCall read_call(const Op& op, const TensorSource& source, const OpSettings& settings) {
  const Letters letters = bind_shapes(op, source);
  NamedTensors inputs;
  for (const OpInput& input : op.inputs) {
    if (source.contains(input.name))
      check_kind(op, input, inputs[input.name] = source.read(input.name));
  }

  const DType dtype =
      settings.out_dtype.value_or(op.dtype.value_or(inputs.at(op.inputs[0].name).dtype()));
  if (settings.out_dtype && op.name != "cast" && !is_working_float(dtype) &&
      !(op.name == "scaled_matmul" && is_fp8(dtype))) {
    refuse(op.name, ": --out-dtype must be f32, f16 or bf16, not ", dtype);
  }
  return {inputs, settings, count_ranks(op, letters, settings.ranks), dtype};
}

Mistake left_unchanged(const std::string& op, std::function<NamedTensors(OpCall)> inputs) {
  return {cause::unchanged, op + " leaves its input as it was, as when it changes only a copy",
          std::move(inputs)};
}

Mistakes mistakes_of(const Op& op, const OpCall& call, const NamedTensors& kernel) {
  Mistakes all = op.mistakes ? op.mistakes(call, kernel) : Mistakes();
  if (op.inputs.empty() || !op.codes.empty() || !is_float(call[op.inputs[0].name].dtype()))
    return all;
  const auto& [first, shape, kind, is_optional] = op.inputs[0];
  const OpInput& last = op.inputs.back();
  const bool keeps_shape = op.name == "attention"       ? call["v"].size(3) == call["q"].size(3)
                           : last.name == upstream_name ? last.shape == shape
                                                        : shape != "..., N";
  if (!keeps_shape) return all;
  all.push_back(left_unchanged(op.name, [first = first](const OpCall& given) {
    NamedTensors results{{"out", given[first]}};
    if (given.has(upstream_name)) results[first + ".grad"] = given[upstream_name];
    return results;
  }));
  return all;
}

NamedTensors run_op(const Op& op, const OpCall& call) {
  const auto run_rank = [&](const Group& world) {
    NamedTensors result = op.run(call, world);
    return world.is_main() ? result : NamedTensors();
  };
  // Large inputs take as long as they take.
  NamedTensors outputs =
      call.ranks == 1 ? op.run(call, Group())
                      : run_ranks(call.ranks, run_rank, {.timeout = std::chrono::hours(24)})[0];
  for (auto& [name, value] : outputs) value = with_canonical_nans(value);
  return outputs;
}

Tensor own_share(const Tensor& x, int axis, const Group& group) {
  return slice(x, axis, balanced_range(x.size(axis), group.size(), group.rank()));
}

}  // namespace goldshard
