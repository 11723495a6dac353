#include "judge/ops/tiles.hpp"

#include <algorithm>

#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "judge/bounds/running_sums.hpp"
#include "judge/progress.hpp"
#include "tensor/blocks.hpp"

namespace goldshard {
namespace {

using Finished = std::map<std::string, Fields>;

bool has_rows(const OpInput& input) {
  return input.shape.starts_with("...") &&
         std::count(input.shape.begin(), input.shape.end(), ',') <= 1;
}

Finished finished(const Op& op, const OpCall& call, const Finish& finish) {
  Finished all;
  for (const auto& [name, result] : op.formula(call)) {
    if (call.wants(name)) all[name] = finish(name, result);
  }
  return all;
}

// "..." becomes one axis. The gradient of an input that all rows share is a sum over them.
Tiling by_plain_rows(const Op& op, const OpCall& call, std::int64_t tile_elements) {
  const Tensor& first = call[op.inputs[0].name];
  Tiling tiling{op.inputs[0].shape == "..." ? first.shape() : without_axis(first.shape(), -1)};
  const std::int64_t rows = numel(tiling.rows);
  tiling.at_once =
      ceil_div(tile_elements * rows + (rows == 0), std::max<std::int64_t>(first.numel(), 1));
  std::vector<OpInput> with_rows;
  for (const OpInput& input : op.inputs) {
    if (has_rows(input)) with_rows.push_back(input);
    if (!has_rows(input)) tiling.sums.insert(input.name + ".grad");
  }
  const auto edited = [with_rows](OpCall each, const auto& edit) {
    for (const OpInput& input : with_rows) {
      for (NamedTensors* tensors : {&each.inputs, &each.placement.stddevs}) {
        if (!tensors->contains(input.name)) continue;
        Tensor& t = tensors->at(input.name);
        if (t.ndim() > 0 || tensors == &each.inputs) t = edit(t, input);
      }
    }
    return each;
  };
  const OpCall flat = edited(call, [=](const Tensor& t, const OpInput& input) {
    return reshape(t, input.shape == "..." ? Shape{rows} : Shape{rows, t.size(-1)});
  });
  tiling.calls = [=](const Rows& tile) {
    return std::vector{
        edited(flat, [=](const Tensor& t, const OpInput&) { return rows_of(t, 0, tile); })};
  };
  return tiling;
}

std::vector<Rows> in_tiles(const Rows& rows, std::int64_t at_once) {
  std::vector<Rows> tiles;
  std::int64_t room = 0;
  for (Range rest : rows) {
    do {  // Even without rows, the results have shapes.
      if (room == 0) tiles.emplace_back();
      room = room == 0 ? at_once : room;
      const std::int64_t taken = std::min(room, rest.size());
      tiles.back().push_back({rest.begin, rest.begin + taken});
      rest.begin += taken;
      room -= taken;
    } while (rest.size() > 0);
  }
  return tiles;
}

}  // namespace

Tensor rows_of(const Tensor& x, int axis, const Rows& rows) {
  return rows.size() == 1 ? slice(x, axis, rows[0]) : slice(x, Slice(x.shape()).with(axis, rows));
}

bool has_plain_rows(const Op& op) {
  return has_rows(op.inputs[0]);
}

std::vector<Tiling> tilings_of(const Op& op, const OpCall& call, std::int64_t tile_elements) {
  if (op.tilings != nullptr) return op.tilings(call, tile_elements);
  if (!has_plain_rows(op)) return {};
  return {by_plain_rows(op, call, tile_elements)};
}

std::vector<Strip> strips_of(const Op& op, const Tiling& tiling, const Rows& rows,
                             const Finish& finish) {
  const std::vector<OpCall> calls = tiling.calls(rows);
  double count = 0;
  for (const Range range : rows) count += static_cast<double>(range.size());
  const double tiles =
      count == 0 ? 1 : static_cast<double>(numel(tiling.rows) * std::ssize(calls)) / count;
  std::vector<Finished> parts(calls.size());
  parallel_for(std::ssize(calls), 1, [&](Range one) {
    const bounds::OneOfBlocks block(tiling.among.value_or(tiles));
    parts[one.begin] =
        finished(op, calls[one.begin], [&](const std::string& name, const Bounded& x) {
          return tiling.sums.contains(name) ? x.fields() : finish(name, x);
        });
  });
  std::vector<Strip> strips;
  for (auto& [name, fields] : parts[0]) {
    for (std::size_t i = 0; parts.size() > 1 && i < fields.size(); ++i) {
      Fields side_by_side;
      for (const Finished& part : parts) side_by_side.push_back(part.at(name)[i]);
      fields[i] = concatenate(side_by_side, -1);
    }
    const Shape of_row(fields[0].shape().begin() + tiling.row_axes, fields[0].shape().end());
    Shape whole = tiling.rows;
    whole.insert(whole.end(), of_row.begin(), of_row.end());
    for (std::int64_t done = 0; const Range range : rows) {
      Strip& strip = strips.emplace_back(Strip{name, whole, range.begin * numel(of_row), fields});
      for (Tensor& x : strip.fields) x = slice(x, 0, {done, done + range.size()});
      done += range.size();
    }
  }
  return strips;
}

Finished for_each_strip(const Op& op, const OpCall& call, const Tiling& tiling, const Rows& rows,
                        const Finish& finish, const std::function<Later(const Strip&)>& take) {
  std::map<std::string, bounds::RunningSums> sums;
  const auto adding = [&sums](const Strip& terms) -> Later {
    return [&sums, terms] {
      const Fields& x = terms.fields;
      sums.try_emplace(terms.name, without_axis(x[0].shape(), 0))
          .first->second.add_rows(Bounded({x[0], x[1], x[2], x[3], x[4]}));
    };
  };
  const std::vector<Rows> tiles = in_tiles(rows, tiling.at_once);
  in_order(std::ssize(tiles), 1, [&](Range one) -> Later {
    Progress::note(one.begin, std::ssize(tiles), "tiles");
    std::vector<Later> rest;
    for (const Strip& strip : strips_of(op, tiling, tiles[one.begin], finish))
      rest.push_back(tiling.sums.contains(strip.name) ? adding(strip) : take(strip));
    return [rest] {
      for (const Later& each : rest) each();
    };
  });
  Finished all;
  for (const auto& [name, each] : sums) all[name] = finish(name, each.totals(call.placement.sums));
  return all;
}

Finished formula_in_tiles(const Op& op, const OpCall& call, const Finish& finish,
                          std::int64_t tile_elements) {
  const std::vector<Tiling> tilings = tilings_of(op, call, tile_elements);
  if (tilings.empty()) return finished(op, call, finish);
  std::mutex mutex;
  std::map<std::string, std::vector<TensorInBlocks>> wholes;
  const auto keep = [&](const Strip& strip) -> Later {
    std::unique_lock lock(mutex);
    std::vector<TensorInBlocks>& own = wholes[strip.name];
    while (own.size() < strip.fields.size())
      own.emplace_back(strip.whole, strip.fields[own.size()].dtype());
    lock.unlock();
    for (std::size_t i = 0; i < own.size(); ++i) own[i].put(strip.first, strip.fields[i]);
    return [] {};
  };
  Finished all;
  for (const Tiling& tiling : tilings)
    all.merge(for_each_strip(op, call, tiling, {{0, numel(tiling.rows)}}, finish, keep));
  for (const auto& [name, fields] : wholes) {
    for (const TensorInBlocks& field : fields) all[name].push_back(field.tensor());
  }
  return all;
}

}  // namespace goldshard
