// `matmul` for each run of a's rows, with a matrix of its own, as in torch._grouped_mm. Rows past
// the last offset are in no group: they are not read, and a kernel need not write their results.

#include <algorithm>
#include <numeric>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/ops/op.hpp"

namespace goldshard {
namespace {

using Offsets = std::vector<std::int64_t>;

// With a 0 before them, so that group g has the rows from element g to element g + 1.
Offsets bounds_of_groups(const OpCall& call) {
  Offsets all = call["offsets"].to_vector<std::int64_t>();
  all.insert(all.begin(), 0);
  const std::int64_t rows = call["a"].size(0);
  for (std::size_t g = 0; g + 1 < all.size(); ++g) {
    if (all[g + 1] >= all[g] && all[g + 1] <= rows) continue;
    refuse("grouped_matmul: offsets[", g, "] is ", all[g + 1], ", but must be from ", all[g],
           " to ", rows, "; each offset is where a group's rows of a end, and not how many it has");
  }
  return all;
}

// Joins the results of `matmul`, which gets each group that has rows as a call of its own.
template <class Result, class Matmul>
std::map<std::string, Result> by_group(const OpCall& call, const Matmul& matmul) {
  const Offsets starts = bounds_of_groups(call);
  const Shape matrix = without_axis(call["b"].shape(), 0);
  const auto none = [&](const char* name, std::int64_t count) {
    return Result(zeros(with_size(call[name].shape(), 0, count), call[name].dtype()));
  };
  std::map<std::string, std::vector<Result>> parts;
  for (std::int64_t g = 0; g < call["b"].size(0); ++g) {
    const Range rows{starts[g], starts[g + 1]};
    if (rows.size() == 0) {
      if (call.has(upstream_name)) parts["b.grad"].push_back(none("b", 1));
      continue;
    }
    OpCall one = call;
    one.wanted.clear();
    one.inputs = {{"a", slice(call["a"], 0, rows)},
                  {"b", reshape(slice(call["b"], 0, {g, g + 1}), matrix)}};
    if (call.has(upstream_name)) one.inputs[upstream_name] = slice(call[upstream_name], 0, rows);
    for (const auto& [name, x] : matmul(one))
      parts[name].push_back(name == "b.grad" ? reshape(x, {1, matrix[0], matrix[1]}) : x);
  }
  const std::int64_t rest = call["a"].size(0) - starts.back();
  parts["out"].emplace_back(zeros({rest, matrix[1]}, call.dtype));
  if (call.has(upstream_name)) {
    parts["a.grad"].push_back(none("a", rest));
    parts["b.grad"].push_back(none("b", 0));
  }
  std::map<std::string, Result> results;
  for (const auto& [name, all] : parts) results.emplace(name, concatenate(all, 0));
  return results;
}

NamedTensors run_groups(const OpCall& call, const Group& world) {
  const Op matmul = find_op("matmul");
  return by_group<Tensor>(call, [&](const OpCall& one) { return matmul.run(one, world); });
}

Results groups_formula(const OpCall& whole) {
  OpCall call = whole;
  for (auto& [name, x] : call.inputs) x = x.ndim() == 2 ? call.probed(x) : x;
  Tensor& ends = call.inputs.at("offsets");
  if (call.is_probe) {  // Of the groups that those rows are in.
    const auto rows = static_cast<double>(call["a"].size(0));
    const Offsets all = ends.to_vector<std::int64_t>();
    const auto last = std::lower_bound(all.begin(), all.end(), call["a"].size(0)) - all.begin();
    const Range groups{0, std::min(last + 1, std::ssize(all))};
    ends = minimum(cast(slice(ends, 0, groups), DType::i64), rows);
    call.inputs["b"] = slice(call["b"], 0, groups);
  }
  return by_group<Bounded>(call, find_op("matmul").formula);
}

void clear_rows_without_group(const OpCall& call, NamedTensors& kernel) {
  const auto used = static_cast<double>(bounds_of_groups(call).back());
  for (auto& [name, x] : kernel) {
    if (name != "b.grad") x = select(unsqueeze(less(arange(x.size(0)), used), 1), x, 0);
  }
}

Mistakes group_mistakes(const OpCall& call, const NamedTensors& kernel) {
  Mistakes all = find_op("matmul").mistakes(call, kernel);
  for (Mistake& mistake : all)
    mistake.outcome = [inner = mistake.outcome](const OpCall& c) {
      return by_group<Tensor>(c, inner);
    };
  const Offsets starts = bounds_of_groups(call);
  const std::int64_t groups = call["b"].size(0);
  const std::int64_t used = starts.back();
  // `end_of(g)` takes the place of each offset but the last.
  const auto add = [&](const char* claim, const auto& end_of) {
    Offsets ends(groups, used);
    for (std::int64_t g = 0; g + 1 < groups; ++g)
      ends[g] = std::clamp<std::int64_t>(end_of(g), 0, used);
    all.push_back(wrong_call(run_groups, cause::group_offsets, claim, [=](OpCall& c) {
      c.inputs["offsets"] = Tensor::from_vector({groups}, ends);
    }));
  };
  add("all rows meet the first matrix", [&](auto) { return used; });
  add("all groups are taken to be equally large", [&](auto g) { return (g + 1) * used / groups; });
  add("each group ends one row late", [&](auto g) { return starts[g + 1] + 1; });
  add("each group ends one row early", [&](auto g) { return starts[g + 1] - 1; });
  add("the offsets are read as the groups' sizes", [&](auto g) {
    return std::accumulate(starts.begin(), starts.begin() + g + 2, std::int64_t{0});
  });
  Offsets filled = starts;
  filled.erase(std::unique(filled.begin(), filled.end()), filled.end());
  filled.resize(starts.size(), used);
  add("an empty group is not counted, so later ones meet earlier matrices",
      [&](auto g) { return filled[g + 1]; });
  return all;
}

}  // namespace

Op grouped_matmul_op() {
  return {.name = "grouped_matmul",
          .summary = "The rows of a up to each offset, times that group's b; ranks split K",
          .inputs = {{"a", "M, K"},
                     {"b", "G, K, N"},
                     {"offsets", "G", OpInput::Kind::integer},
                     optional_input(upstream_name, "M, N")},
          .options = {"--out-dtype"},
          .run = run_groups,
          .formula = groups_formula,
          .mistakes = group_mistakes,
          .clear_unspecified = clear_rows_without_group,
          .can_understate = true};
}

}  // namespace goldshard
