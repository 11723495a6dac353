// Rotary embeddings: x cos + partner(x) sin, where feature i's partner is i + d/2 among the first
// d, or its neighbour. Ranks share out the samples.

#include <algorithm>
#include <cmath>

#include <goldshard/nn/attention.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/bounds/rules.hpp"
#include "judge/ops/layers.hpp"
#include "judge/ops/tiles.hpp"

namespace goldshard {
namespace {

Tensor frequencies_of(const OpCall& call) {
  return call.has("frequencies") ? call["frequencies"]
                                 : rotary_frequencies(call["x"].size(3), call.settings.theta);
}

NamedTensors run_rotary(const OpCall& call, const Group& world) {
  RotaryOptions options{.first_position = call.settings.position,
                        .scale = call.settings.scale.value_or(1),
                        .partial = true,
                        .pairs = call.settings.pairs};
  if (call.has("positions")) options.positions = own_share(call["positions"], 0, world);
  return differentiate(call, call.dtype, [&](const Variables& inputs) {
    const Variable x = own_rows(inputs.at("x"), world);
    return gather_from_region(rotary(x, frequencies_of(call), options), world, 0);
  });
}

// [B or 1, T, 1, d/2]
Bounded angles_of(const OpCall& call) {
  const std::int64_t length = call["x"].size(1);
  const Tensor counted = call.has("positions") ? call["positions"] : unsqueeze(arange(length), 0);
  const Bounded positions(reshape(cast(counted, DType::f64), {counted.size(0), length, 1, 1}) +
                          static_cast<double>(call.settings.position));
  // A kernel that computes a given table by itself gets other last bits.
  if (call.has("frequencies")) return positions * (Bounded(call["frequencies"]) * 1.0);
  const std::int64_t pairs = call["x"].size(3) / 2;
  return positions * exp(-(Bounded(arange(pairs)) / static_cast<double>(pairs)) *
                         std::log(call.settings.theta));
}

// Transposes the first features, as a grid. That turns neighbouring pairs into halves, or back.
Bounded regrouped(const Bounded& all, std::int64_t rows, std::int64_t columns) {
  return all.viewed([=](const Tensor& x) {
    const std::vector<Tensor> parts = split(x, 3, {rows * columns, x.size(3) - rows * columns});
    const Tensor grid = reshape(parts[0], {x.size(0), x.size(1), x.size(2), rows, columns});
    return concatenate({reshape(transpose(grid), parts[0].shape()), parts[1]}, 3);
  });
}

Results rotary_formula(const OpCall& call) {
  const auto keep = [&](const Bounded& x) { return stored(x, call.dtype); };
  const Bounded angles = angles_of(call);
  const std::int64_t pairs = angles.shape()[3];
  const Shape half = with_size(call["x"].shape(), 3, pairs);
  const std::int64_t width = call["x"].size(3);
  // Both features of a pair meet the same entry.
  const auto table = [&](const Bounded& x) {
    return shared(keep(call.settings.scale ? x * *call.settings.scale : x), half);
  };
  const Bounded cosine = table(cos(angles));
  const Bounded cosines = bounds::concatenate({cosine, cosine}, 3);
  const Bounded sine = table(sin(angles));
  const Bounded sines = bounds::concatenate({-sine, sine}, 3);
  const auto in_halves = [&](const Bounded& all, const Bounded& signed_sines) {
    const Bounded x = slice(all, 3, {0, 2 * pairs});
    const Bounded partners = x.viewed([=](const Tensor& t) {
      return concatenate({slice(t, 3, {pairs, 2 * pairs}), slice(t, 3, {0, pairs})}, 3);
    });
    Bounded turned = keep(x * cosines) + keep(partners * signed_sines);
    if (width == 2 * pairs) return turned;
    return bounds::concatenate({turned, slice(all, 3, {2 * pairs, width})}, 3);
  };
  const auto rotated = [&](const Bounded& x, const Bounded& by) {
    if (call.settings.pairs == RotaryPairs::halves) return in_halves(x, by);
    return regrouped(in_halves(regrouped(x, pairs, 2), by), 2, pairs);
  };
  Results results;
  if (call.wants("out")) results.emplace("out", rotated(call.operand("x"), sines));
  if (call.has(upstream_name))
    results.emplace("x.grad", rotated(call.operand(upstream_name), -sines));
  return results;
}

// Each token is a sample of its own. The angles' errors count as shared among its heads.
std::vector<Tiling> rotary_tilings(const OpCall& call, std::int64_t tile_elements) {
  const Shape& shape = call["x"].shape();
  if (numel(shape) <= tile_elements || shape[2] == 1 || !call.placement.stddevs.empty()) return {};
  const Shape tokens{shape[0], shape[1]};
  OpCall flat = call;
  flat.inputs.try_emplace("positions", broadcast_to(arange(shape[1]), tokens));
  for (auto& [name, x] : flat.inputs) {
    if (name == "positions") x = reshape(x, {numel(tokens), 1});
    if (x.ndim() == 4) x = reshape(x, {numel(tokens), 1, shape[2], shape[3]});
  }
  const auto calls = [flat](const Rows& rows) {
    OpCall part = flat;
    for (auto& [name, x] : part.inputs) x = name == "frequencies" ? x : rows_of(x, 0, rows);
    return std::vector{part};
  };
  const std::int64_t tables = call.has("positions") ? std::min(shape[0], shape[1]) : 1;
  return {{tokens, ceil_div(tile_elements, shape[2] * shape[3]), calls, 2, tables}};
}

Mistakes rotary_mistakes(const OpCall& call, const NamedTensors&) {
  Mistakes all;
  const auto add = [&](const char* cause, const std::string& claim, const auto& edit) {
    all.push_back(wrong_call(run_rotary, cause, claim, edit));
  };
  if (call.settings.pairs == RotaryPairs::halves) {
    add(cause::rotary_pairs, "neighbouring features rotate, and not i with i + D/2",
        [](OpCall& c) { c.settings.pairs = RotaryPairs::interleaved; });
  } else {
    add(cause::rotary_pairs, "feature i rotates with i + D/2, and not with its neighbour",
        [](OpCall& c) { c.settings.pairs = RotaryPairs::halves; });
  }
  const Tensor right = frequencies_of(call);
  const auto with_table = [&](const char* cause, const std::string& claim, const Tensor& wrong) {
    add(cause, claim, [=](OpCall& c) { c.inputs["frequencies"] = wrong; });
  };
  for (const DType dtype : {DType::bf16, DType::f16}) {
    with_table(cause::rotary_precision, text("the rotary frequencies are rounded to ", dtype),
               cast(cast(right, dtype), DType::f32));
  }
  // The bases of well-known models.
  for (const std::int64_t base :
       {10'000, 50'000, 100'000, 150'000, 500'000, 1'000'000, 2'000'000, 5'000'000, 10'000'000}) {
    if (right.numel() == 0) break;
    with_table(cause::rotary_table,
               text("the rotary frequencies are the plain ones of base ", base),
               rotary_frequencies(2 * right.numel(), static_cast<double>(base)));
  }
  with_table(cause::rotary_table, "the rotary angles have the other sign", -right);
  with_table(cause::rotary_table, "the rotary exponents are i / D, and not 2i / D", sqrt(right));
  add(cause::rotary_table, "the rotary positions are one ahead",
      [](OpCall& c) { ++c.settings.position; });
  add(cause::rotary_table, "the rotary positions are 0, 1, 2 and so on", [](OpCall& c) {
    c.settings.position = 0;
    c.inputs.erase("positions");
  });
  if (call.settings.scale) {
    add(cause::rotary_table, "the rotary cosines and sines are not scaled",
        [](OpCall& c) { c.settings.scale.reset(); });
  }
  return all;
}

}  // namespace

std::vector<Op> rotary_ops() {
  Op op{"rotary",
        "Rotates the pairs (i, i + D/2), or (2i, 2i + 1)",
        {{"x", "B, T, H, D"},
         {"positions", "B, T", OpInput::Kind::integer, true},
         optional_input("frequencies", "P"),
         optional_input(upstream_name, "B, T, H, D")},
        {"--theta", "--position", "--pairs", "--out-dtype"},
        run_rotary,
        rotary_formula,
        rotary_mistakes,
        "smaller positions"};
  op.tilings = rotary_tilings;
  return {op};
}

}  // namespace goldshard
