#include "judge/ops/tiles.hpp"

#include <algorithm>

#include <goldshard/tensor/views.hpp>
#include <set>

#include "core/indexing.hpp"
#include "judge/bounds/sums.hpp"
#include "tensor/blocks.hpp"

namespace goldshard {
namespace {

bool has_rows(const OpInput& input) {
  return input.shape.starts_with("...") &&
         std::count(input.shape.begin(), input.shape.end(), ',') <= 1;
}

Tensor as_rows(const OpInput& input, const Tensor& x) {
  if (input.shape == "...") return reshape(x, {x.numel()});
  return reshape(x, {numel(without_axis(x.shape(), -1)), x.size(-1)});
}

}  // namespace

bool is_tiled(const Op& op) {
  return has_rows(op.inputs[0]);
}

Results formula_in_tiles(const Op& op, const OpCall& call,
                         const std::function<Bounded(const std::string&, const Bounded&)>& finish,
                         std::int64_t tile_elements) {
  std::set<std::string> sums;
  const auto finished = [&](Results results) {
    for (auto& [name, x] : results) x = sums.contains(name) ? x : finish(name, x);
    return results;
  };
  if (!is_tiled(op)) return finished(op.formula(call));
  NamedTensors by_row;
  for (const OpInput& input : op.inputs) {
    if (!has_rows(input)) sums.insert(input.name + ".grad");
    if (has_rows(input) && call.has(input.name))
      by_row[input.name] = as_rows(input, call[input.name]);
  }
  const Tensor& x = by_row.at(op.inputs[0].name);
  const std::int64_t rows = x.size(0);
  const std::int64_t at_once =
      x.numel() == 0 ? rows + 1 : ceil_div(tile_elements * rows, x.numel());
  const auto of_tile = [&](Range tile) {
    const bounds::OneOfBlocks one(
        rows == 0 ? 1 : static_cast<double>(rows) / static_cast<double>(tile.size()));
    OpCall part = call;
    for (const auto& [name, whole] : by_row) part.inputs[name] = slice(whole, 0, tile);
    return finished(op.formula(part));
  };

  Results results = of_tile({0, std::min(rows, at_once)});
  if (rows > at_once) {
    std::map<std::string, std::vector<TensorInBlocks>> fields;
    for (const auto& [name, first] : results) {
      for (const Tensor& field : first.fields())
        fields[name].emplace_back(with_size(field.shape(), 0, rows), DType::f64);
    }
    parallel_for(rows, at_once, [&](Range tile) {
      for (const auto& [name, part] : tile.begin == 0 ? results : of_tile(tile)) {
        const std::int64_t first = numel(with_size(part.shape(), 0, tile.begin));
        for (std::size_t i = 0; i < part.fields().size(); ++i)
          fields.at(name)[i].put(first, part.fields()[i]);
      }
    });
    for (const auto& [name, all] : fields)
      results.at(name) = Bounded(
          {all[0].tensor(), all[1].tensor(), all[2].tensor(), all[3].tensor(), all[4].tensor()});
  }
  for (auto& [name, terms] : results) {
    if (sums.contains(name)) terms = finish(name, sum(terms, 0));
  }
  return results;
}

}  // namespace goldshard
