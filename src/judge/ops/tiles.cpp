#include "judge/ops/tiles.hpp"

#include <algorithm>
#include <set>

#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "judge/bounds/sums.hpp"
#include "tensor/blocks.hpp"

namespace goldshard {
namespace {

using Finished = std::map<std::string, Fields>;

bool has_rows(const OpInput& input) {
  return input.shape.starts_with("...") &&
         std::count(input.shape.begin(), input.shape.end(), ',') <= 1;
}

// As [rows, N], or as [rows] if every axis counts as rows.
Tensor as_rows(const Tensor& x, bool has_columns) {
  if (!has_columns) return reshape(x, {x.numel()});
  return reshape(x, {numel(without_axis(x.shape(), -1)), x.size(-1)});
}

Finished finished(const Op& op, const OpCall& call, const Finish& finish) {
  Finished all;
  for (const auto& [name, result] : op.formula(call)) {
    if (call.wants(name)) all[name] = finish(name, result);
  }
  return all;
}

// Joins `of_tile` of each run of `at_once` rows.
Finished by_rows(std::int64_t rows, std::int64_t at_once,
                 const std::function<Finished(Range)>& of_tile) {
  if (rows <= at_once) return of_tile({0, rows});
  std::map<std::string, std::vector<TensorInBlocks>> whole;
  std::once_flag is_allocated;
  parallel_for(rows, at_once, [&](Range tile) {
    const Finished parts = of_tile(tile);
    std::call_once(is_allocated, [&] {
      for (const auto& [name, fields] : parts) {
        for (const Tensor& x : fields)
          whole[name].emplace_back(with_size(x.shape(), 0, rows), x.dtype());
      }
    });
    for (const auto& [name, fields] : parts) {
      for (std::size_t i = 0; i < fields.size(); ++i)
        whole.at(name)[i].put(numel(with_size(fields[i].shape(), 0, tile.begin)), fields[i]);
    }
  });
  Finished all;
  for (const auto& [name, fields] : whole) {
    for (const TensorInBlocks& field : fields) all[name].push_back(field.tensor());
  }
  return all;
}

// Each tile prepares its rows of a and its columns of b anew, so it is larger than others.
Finished product_in_tiles(const Op& op, const OpCall& call, const Finish& finish) {
  constexpr std::int64_t side = 256;
  const Tensor a = as_rows(call["a"], true);
  const std::int64_t width = call["b"].size(1);
  const auto tiles = static_cast<double>(ceil_div(a.size(0), side) * ceil_div(width, side));
  Finished all = by_rows(a.size(0), side, [&](Range rows) {
    std::vector<Fields> parts(ceil_div(width, side));
    parallel_for(width, side, [&](Range columns) {
      const bounds::OneOfBlocks one(tiles);
      OpCall part = call;
      part.inputs = {{"a", slice(a, 0, rows)}, {"b", slice(call["b"], 1, columns)}};
      if (call.has("bias")) part.inputs["bias"] = slice(call["bias"], 0, columns);
      parts[columns.begin / side] = finished(op, part, finish).at("out");
    });
    Fields joined;
    for (std::size_t i = 0; i < parts[0].size(); ++i) {
      Fields pieces;
      for (const Fields& part : parts) pieces.push_back(part[i]);
      joined.push_back(concatenate(pieces, 1));
    }
    return Finished{{"out", joined}};
  });
  for (Tensor& x : all.at("out")) x = reshape(x, with_size(call["a"].shape(), -1, width));
  return all;
}

}  // namespace

bool is_tiled(const Op& op) {
  return has_rows(op.inputs[0]);
}

Finished formula_in_tiles(const Op& op, const OpCall& call, const Finish& finish,
                          std::int64_t tile_elements) {
  if (op.name == "matmul" && !call.has(upstream_name) && call["b"].ndim() == 2 &&
      call["b"].numel() > 0)
    return product_in_tiles(op, call, finish);
  if (!is_tiled(op)) return finished(op, call, finish);

  const Tensor& first = call[op.inputs[0].name];
  const Tensor x = as_rows(first, op.inputs[0].shape != "...");
  const std::int64_t rows = x.size(0);
  const std::int64_t at_once = x.numel() == 0 ? rows : ceil_div(tile_elements * rows, x.numel());
  std::set<std::string> sums;
  OpCall flat = call;
  std::vector<const OpInput*> with_rows;
  const auto edit_rows = [&](OpCall& each, const auto& edit) {
    for (const OpInput* input : with_rows) {
      for (NamedTensors* tensors : {&each.inputs, &each.placement.stddevs}) {
        if (!tensors->contains(input->name)) continue;
        Tensor& t = tensors->at(input->name);
        if (t.ndim() > 0 || tensors == &each.inputs) edit(t, *input);
      }
    }
  };
  for (const OpInput& input : op.inputs) {
    if (has_rows(input)) with_rows.push_back(&input);
    if (!has_rows(input)) sums.insert(input.name + ".grad");
  }
  edit_rows(flat, [](Tensor& t, const OpInput& input) { t = as_rows(t, input.shape != "..."); });

  Finished all = by_rows(rows, at_once, [&](Range tile) {
    const bounds::OneOfBlocks one(
        rows == 0 ? 1 : static_cast<double>(rows) / static_cast<double>(tile.size()));
    OpCall part = flat;
    edit_rows(part, [&](Tensor& t, const OpInput&) { t = slice(t, 0, tile); });
    return finished(op, part, [&](const std::string& name, const Bounded& result) {
      return sums.contains(name) ? Fields(result.fields().begin(), result.fields().end())
                                 : finish(name, result);
    });
  });
  for (auto& [name, fields] : all) {
    if (sums.contains(name)) {
      const Bounded terms({fields[0], fields[1], fields[2], fields[3], fields[4]});
      fields = finish(name, sum(terms, 0, call.placement.sums));
      continue;
    }
    for (Tensor& field : fields)
      field = reshape(field,
                      field.ndim() == x.ndim() ? first.shape() : without_axis(first.shape(), -1));
  }
  return all;
}

}  // namespace goldshard
