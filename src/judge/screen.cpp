// Most results are right, and to show that takes much less than to explain a failure. This can only
// pass a result. Whatever it doubts is judged again, whole.
//
// 1. Rows that have our own bits are right, and need no formula. In 16 bits, most rows of a
//    careful kernel have them.
// 2. The formula's other rows go to the tests while they are in cache, and are then dropped.
// 3. Telltale mistakes are made only on a sample of rows in the middle. If those alone are far
//    from a mistake, beside the errors of all rows, the result cannot be like it.
// 4. Matrix products leave out the further products that only widen their tolerance. A result
//    within less is right, and a sample with the whole tolerance gives its resolution.

#include "judge/screen.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/output_judge.hpp"
#include "judge/statistics/arrays.hpp"
#include "judge/statistics/examination.hpp"
#include "judge/statistics/narrow.hpp"

namespace goldshard {
namespace {

Tensor part_of(const Tensor& whole, const Strip& strip) {
  const Tensor& like = strip.fields[0];
  return reshape(slice(reshape(whole, {-1}), 0, {strip.first, strip.first + like.numel()}),
                 like.shape());
}

// What each telltale mistake gives for those rows.
std::vector<NamedTensors> telltales(const Op& op, const Tiling& tiling, Range rows) {
  std::vector<NamedTensors> all;
  for (const OpCall& part : tiling.calls({rows})) {
    std::size_t i = 0;
    for (const Mistake& mistake : mistakes_of(op, part, {})) {
      if (!mistake.is_telltale || part.settings.allowed.contains(mistake.cause)) continue;
      if (all.size() == i) all.emplace_back();
      for (const auto& [name, x] : mistake.outcome(part.in_f32())) {
        if (const auto [so_far, is_first] = all[i].emplace(name, x); !is_first)
          so_far->second = concatenate({so_far->second, x}, -1);
      }
      ++i;
    }
  }
  return all;
}

// What is found of one result.
struct Findings {
  Examination tests;
  double sampled_resolution;
  // Of the sample from each telltale mistake, and of all judged rows from the truth, or from it cut
  // off.
  std::vector<Distances> telltales = {};
  Distances all = {};

  Findings(const Shape& shape, double resolution)
      : tests(shape, 0, true), sampled_resolution(resolution) {}

  [[nodiscard]] bool is_unlike_each(const Distances& errors) const {
    return errors.are_unlike_given(errors) &&
           std::all_of(telltales.begin(), telltales.end(),
                       [&](const Distances& part) { return errors.are_unlike_given(part); });
  }
};

class Screen {
 public:
  Screen(const Op& op, const OpCall& call, const NamedTensors& kernel, const NamedTensors& ours,
         const DTypeOf& dtype_of)
      : op_(op), call_(call), ours_(ours), dtype_of_(dtype_of) {
    for (const auto& [name, x] : kernel) kernel_[name] = contiguous(x);
  }

  // For an op without tiles.
  void add_whole(Screened& found) const {
    OpCall probe = call_;
    probe.is_probe = true;
    probe.placement.sums.understates = false;
    std::map<std::string, double> sampled;
    for (const auto& [name, sizes] : formula_in_tiles(op_, probe, finish_))
      sampled[name] = mismatch(sizes[0], expectation_of(sizes)).resolution;
    if (sampled.empty()) return;
    for (const auto& [name, sizes] : formula_in_tiles(op_, call_, finish_)) {
      const Tensor& actual = kernel_.at(name);
      // Whether a result shows too little is for the whole formula to say.
      if (actual.shape() != sizes[0].shape() || sampled.at(name) == 0 || sampled.at(name) > 0.25)
        continue;
      const Mismatch own = mismatch(actual, expectation_of(sizes));
      if (own.fails() || own.resolution > 0.25) continue;
      found.sizes[name] = sizes;
      found.least_resolutions[name] = sampled.at(name);
    }
  }

  // `quick` has the same rows as `tiling`, and may understate their errors.
  void add(const Tiling& tiling, const Tiling& quick, Screened& found) const {
    const std::int64_t rows = numel(tiling.rows);
    const std::int64_t few = std::min(ceil_div(rows, 32), tiling.at_once);
    const Range sample{(rows - few) / 2, (rows + few) / 2};
    const std::vector<NamedTensors> wrong = telltales(op_, tiling, sample);
    std::map<std::string, Findings> results;
    const auto errors_of = [&](const Strip& strip, const Tensor& actual) {
      const DType dtype = dtype_of_(strip.name);
      const Tensor& right = strip.fields[0];
      if (arrays::is_narrow(dtype)) return Distances(actual, right, truncated(right, dtype), dtype);
      return wrong.empty() ? Distances() : Distances(actual, right, right, dtype);
    };
    bool has_sums = false;
    for (const Strip& strip : strips_of(op_, tiling, {sample}, finish_)) {
      has_sums = has_sums || tiling.sums.contains(strip.name);
      if (tiling.sums.contains(strip.name)) continue;
      const Tensor& whole = kernel_.at(strip.name);
      if (whole.shape() != strip.whole) return;
      const Tensor actual = part_of(whole, strip);
      const Mismatch own = mismatch(actual, expectation_of(strip.fields));
      Findings& result =
          results.try_emplace(strip.name, whole.shape(), own.resolution).first->second;
      for (const NamedTensors& outcome : wrong) {
        if (!outcome.contains(strip.name)) continue;
        result.telltales.emplace_back(actual, strip.fields[0],
                                      reshape(outcome.at(strip.name), actual.shape()),
                                      dtype_of_(strip.name));
      }
      if (own.fails() || own.resolution == 0 || !result.is_unlike_each(errors_of(strip, actual)))
        return;
    }
    if (results.empty()) return;

    const auto measure = [&](const Strip& strip) -> Later {
      Findings& result = results.at(strip.name);
      const Tensor actual = part_of(kernel_.at(strip.name), strip);
      return [&result, errors = errors_of(strip, actual),
              rest = result.tests.measure(strip.first, actual, expectation_of(strip.fields))] {
        rest();
        result.all += errors;
      };
    };
    const Rows open = has_sums ? Rows{{0, rows}} : rows_to_judge(names_in(results), rows, sample);
    found.sizes.merge(for_each_strip(op_, call_, quick, open, finish_, measure));
    for (auto& [name, result] : results) {
      Mismatch all = stored_as(result.tests.finish(), dtype_of_(name));
      if (call_.placement.sums.understates)
        all.resolution = std::max(all.resolution, result.sampled_resolution);
      if (!all.fails() && !all.shows_nothing() && result.is_unlike_each(result.all))
        found.passed[name] = all;
    }
  }

 private:
  // The sample, and those in which any of these results lacks our bits. The tests take whole rows
  // of the last axis, and short ones are not worth taking alone.
  [[nodiscard]] Rows rows_to_judge(const std::vector<std::string>& names, std::int64_t rows,
                                   Range sample) const {
    std::int64_t run = 1;
    std::vector<std::pair<Tensor, Tensor>> pairs;
    for (const std::string& name : names) {
      const Tensor& x = kernel_.at(name);
      if (!ours_.contains(name) || x.dtype() != ours_.at(name).dtype()) return {{0, rows}};
      pairs.emplace_back(x, contiguous(ours_.at(name)));
      const std::int64_t width = x.ndim() < 2 ? 1 : x.size(-1);
      run = std::lcm(run, ceil_div(width, x.numel() / rows));
    }
    std::int64_t widest = 1;
    for (const auto& pair : pairs) widest = std::max(widest, pair.first.numel() / rows);
    run *= ceil_div(chunk_size, run * widest);

    Rows open;
    for (std::int64_t first = 0; first < rows; first += run) {
      const Range own{first, std::min(first + run, rows)};
      const auto differs = [&](const std::pair<Tensor, Tensor>& pair) {
        const std::int64_t bytes = pair.first.byte_count() / rows;
        return std::memcmp(data_of<char>(pair.first) + first * bytes,
                           data_of<char>(pair.second) + first * bytes, own.size() * bytes) != 0;
      };
      const bool is_sampled = own.begin < sample.end && sample.begin < own.end;
      if (!is_sampled && std::none_of(pairs.begin(), pairs.end(), differs)) continue;
      if (open.empty() || open.back().end < first) open.push_back(own);
      open.back().end = own.end;
    }
    return open;
  }

  const Op& op_;
  const OpCall& call_;
  NamedTensors kernel_;
  const NamedTensors& ours_;
  const DTypeOf& dtype_of_;
  Finish finish_ = [this](const std::string& name, const Bounded& x) {
    return sizes_of(x, dtype_of_(name));
  };
};

}  // namespace

Screened screen(const Op& op, OpCall call, const NamedTensors& kernel, const NamedTensors& ours,
                const DTypeOf& dtype_of) {
  const auto is_large = [](const auto& named) { return named.second.numel() >= least_sampled; };
  if (std::none_of(kernel.begin(), kernel.end(), is_large) || !op.codes.empty()) return {};
  const std::vector<Tiling> in_full = tilings_of(op, call);
  call.placement.sums.understates = op.can_understate;
  const std::vector<Tiling> quick = tilings_of(op, call);
  const Screen each(op, call, kernel, ours, dtype_of);
  Screened found;
  if (op.can_understate && op.tilings == nullptr) each.add_whole(found);
  for (std::size_t k = 0; k < quick.size(); ++k) each.add(in_full[k], quick[k], found);
  return found;
}

bool plainly_passes(const Op& op, OpCall call, const Tensor& out) {
  call.wanted = {"out"};
  const auto dtype_of = [&](const std::string&) { return out.dtype(); };
  return out.dtype() == call.dtype &&
         !screen(op, call, {{"out", out}}, {}, dtype_of).passed.empty();
}

}  // namespace goldshard
