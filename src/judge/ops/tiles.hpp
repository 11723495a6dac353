#pragma once

#include "judge/ops/op.hpp"
#include "judge/statistics/in_order.hpp"

// A formula in f64 with its errors takes many times the memory of its results, and is slow outside
// the cache. So it sees a few rows at a time, on all cores.
namespace goldshard {

inline constexpr std::int64_t usual_tile = 1 << 15;

/// In rising order.
using Rows = std::vector<Range>;
/// Those indices of an axis.
[[nodiscard]] Tensor rows_of(const Tensor& x, int axis, const Rows& rows);

/// How some of a call's results fall into rows that can be computed apart.
struct Tiling {
  /// The axes of each result that count as rows.
  Shape rows;
  std::int64_t at_once;
  /// The calls that give some of those rows as one axis, side by side.
  std::function<std::vector<OpCall>(const Rows&)> calls;
  /// How many axes stand for the rows in their results.
  int row_axes = 1;
  /// For `OneOfBlocks`, if it is not the number of tiles.
  std::optional<double> among = {};
  /// Results for which the formula gives each row's term.
  std::set<std::string> sums = {};
};

/// Whether its first input is [...] or [..., N]. It then needs no tilings of its own.
[[nodiscard]] bool has_plain_rows(const Op& op);
/// None if the formula has to see the whole call.
[[nodiscard]] std::vector<Tiling> tilings_of(const Op& op, const OpCall& call,
                                             std::int64_t tile_elements = usual_tile);

/// What a caller keeps of a result, as tensors of its shape.
using Fields = std::vector<Tensor>;
using Finish = std::function<Fields(const std::string& name, const Bounded& result)>;

/// The elements of a result from `first` on, in row-major order.
struct Strip {
  std::string name;
  Shape whole;
  std::int64_t first;
  Fields fields;
};

/// `finish` of each result that the call wants, for each range of one tile. Terms of sums stay as
/// they are.
[[nodiscard]] std::vector<Strip> strips_of(const Op& op, const Tiling& tiling, const Rows& rows,
                                           const Finish& finish);

/// Shows `take` the strips of these rows, on any thread, and calls what it returns in their order.
/// It returns the results that are sums over the rows.
[[nodiscard]] std::map<std::string, Fields> for_each_strip(
    const Op& op, const OpCall& call, const Tiling& tiling, const Rows& rows, const Finish& finish,
    const std::function<Later(const Strip&)>& take);

/// The op's formula, with `finish` of each result that the call wants.
[[nodiscard]] std::map<std::string, Fields> formula_in_tiles(
    const Op& op, const OpCall& call, const Finish& finish,
    std::int64_t tile_elements = usual_tile);

}  // namespace goldshard
