#include "optim/share.hpp"

#include <algorithm>
#include <span>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/views.hpp>

#include "comm/communicator.hpp"
#include "core/text.hpp"
#include "nn/masters.hpp"
#include "tensor/set_up.hpp"

namespace goldshard {
namespace {

// Whether a rank of `stages` comes before this one in `sharers`.
bool follows_another_stage(const GroupRef& sharers, const Group& stages) {
  const auto earlier = std::span(sharers.members()).first(sharers.rank());
  return stages.size() > 1 &&
         std::find_first_of(earlier.begin(), earlier.end(), stages.members().begin(),
                            stages.members().end()) != earlier.end();
}

// From each rank's tensor in the parameter's local shape. The shards may be any slices.
Tensor gather_shards(const Parameter& parameter, const Tensor& local, const TagOptions& tag) {
  if (parameter.options().split_over.empty() || local.ndim() == 0) return local;
  Tensor values = reshape(local, {local.numel()});
  Numbers places;  // For each axis of each shard, a count of ranges and then their ends.
  for (int axis = 0; axis < local.ndim(); ++axis) {
    const std::vector<Range>& ranges = parameter.slice().ranges(axis);
    places.push_back(std::ssize(ranges));
    for (const Range range : ranges) places.insert(places.end(), {range.begin, range.end});
  }
  for (const GroupRef& group : parameter.options().split_over) {
    values = gather_tensor(values, Communicator::group_of(group), 0, tag);
    for (const Numbers& theirs : all_gather_list(std::exchange(places, {}), group, "slices"))
      places.insert(places.end(), theirs.begin(), theirs.end());
  }

  std::vector<Shard> shards;
  Range own;
  for (std::size_t at = 0; at < places.size();) {
    Slice place(parameter.slice().global_shape());
    for (int axis = 0; axis < local.ndim(); ++axis) {
      std::vector<Range> ranges(places.at(at++));
      for (Range& range : ranges) range = {places.at(at++), places.at(at++)};
      place = place.with(axis, ranges);
    }
    own = {own.end, own.end + numel(place.local_shape())};
    shards.push_back({reshape(slice(values, 0, own), place.local_shape()), place});
  }
  return assemble(shards);
}

}  // namespace

Tensor Share::reduce(const Sum& terms) const {
  return terms.partial_over(data_).round(dtype(), {.tag = parameter_.name()});
}

Sum Share::squares(const Tensor& gradient, const ParallelGroups& groups) const {
  const Tensor flat = reshape(gradient, {gradient.numel()});
  Sum sum = Sum::product(flat, flat, {0});
  // A weight that is tied across pipeline stages counts on the first.
  for (const GroupRef& group : parameter_.options().summed_over) {
    if (follows_another_stage(group, groups.pipeline)) sum = Sum::zero({});
  }
  // The two groups of an expert overlap that of the other weights, so it is added over that.
  const bool has_two_groups = is_expert(parameter_, groups);
  if (has_two_groups && !is_part() && data_.rank() != 0) sum = Sum::zero({});
  for (const GroupRef& group : parameter_.options().split_over) {
    if (!contains({groups.expert}, group)) sum = sum.partial_over(group);
  }
  return has_two_groups || is_part() ? sum.partial_over(groups.data) : sum;
}

Tensor Share::weight() const {
  return Masters::keeps_rows(parameter_) ? parameter_.held().value : cut(parameter_.master());
}

ParameterState Share::first_state(const UpdateRule& rule) const {
  ParameterState state{.slice = slice()};
  for (const std::string& key : rule.state_names(info_of(parameter_)))
    state.tensors[key] = zeros(weight().shape(), dtype());
  return state;
}

void Share::update(const UpdateRule& rule, const Tensor& gradient, double clip,
                   ParameterState& state) const {
  const auto require = [&](const char* call, const Tensor& x, const Shape& shape) {
    if (x.shape() == shape) return;
    refuse("Update::", call, " of \"", parameter_.name(), "\" needs the shape ", shape, ", not ",
           describe(x));
  };
  const auto whole = [&](const Tensor& x) {
    require("whole", x, gradient.shape());
    // Its own tag, or a rank that skips the call could take `x` for part of the new weight.
    const TagOptions tag{"Update::whole of " + parameter_.name()};
    return gather_shards(parameter_, join(x, tag), tag);
  };
  const auto part = [&](const Tensor& x) {
    require("part", x, parameter_.slice().global_shape());
    return clone(cut(goldshard::slice(x, parameter_.slice())));
  };
  Update update{info_of(parameter_), weight(),      gradient, clip,
                state.step + 1,      state.tensors, whole,    part};
  const Tensor result = rule.update(update);
  ++state.step;
  state.tensors = std::move(update.state);
  update.weight = {};  // So that the old weight is freed as soon as the parameter lets go of it.
  if (Masters::keeps_rows(parameter_)) return Masters::assign_rows(parameter_, result);
  parameter_.assign(join(result, {parameter_.name()}));
}

}  // namespace goldshard
