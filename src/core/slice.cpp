#include <goldshard/core/slice.hpp>

#include <algorithm>
#include <ostream>

#include "core/indexing.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

// Drops empty ranges and joins those that touch, so that equal slices compare equal. An axis with
// no elements keeps one empty range, which still says where the shard would be.
std::vector<Range> simplified(const std::vector<Range>& ranges) {
  std::vector<Range> result;
  for (const Range range : ranges) {
    if (range.size() == 0) continue;
    if (!result.empty() && result.back().end == range.begin) {
      result.back().end = range.end;
    } else {
      result.push_back(range);
    }
  }
  if (result.empty()) result.push_back(ranges.empty() ? Range{} : ranges.front());
  return result;
}

}  // namespace

Slice::Slice(Shape global_shape) : global_shape_(std::move(global_shape)) {
  (void)numel(global_shape_);  // Refuses impossible shapes.
  for (const std::int64_t size : global_shape_) ranges_.push_back({{0, size}});
}

Slice Slice::with(int axis, std::vector<Range> ranges) const {
  axis = checked_axis("Slice", global_shape_, axis);
  for (const Range range : ranges) {
    if (range.begin < 0 || range.end < range.begin || range.end > global_shape_[axis]) {
      refuse("Slice: range ", range, " does not fit axis ", axis, " of ", global_shape_);
    }
  }
  Slice result = *this;
  result.ranges_[axis] = simplified(ranges);

  ranges = result.ranges_[axis];
  std::sort(ranges.begin(), ranges.end(), [](Range a, Range b) { return a.begin < b.begin; });
  for (std::size_t i = 1; i < ranges.size(); ++i) {
    if (ranges[i].begin < ranges[i - 1].end) {
      refuse("Slice: ranges ", ranges[i - 1], " and ", ranges[i], " overlap on axis ", axis);
    }
  }
  return result;
}

Slice Slice::with(int axis, Range range) const {
  return with(axis, std::vector{range});
}

Slice Slice::narrow(int axis, Range range) const {
  axis = checked_axis("Slice", global_shape_, axis);
  if (range.begin < 0 || range.end < range.begin || range.end > local_shape()[axis]) {
    refuse("Slice: local range ", range, " does not fit axis ", axis, " of ", local_shape());
  }
  std::vector<Range> kept;
  std::int64_t start = 0;  // The local index of the first element of `held`.
  for (const Range held : ranges_[axis]) {
    const auto global = [&](std::int64_t local) {
      return held.begin + std::clamp<std::int64_t>(local - start, 0, held.size());
    };
    kept.push_back({global(range.begin), global(range.end)});
    start += held.size();
  }
  return with(axis, std::move(kept));
}

Shape Slice::local_shape() const {
  Shape shape(ranges_.size(), 0);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    for (const Range range : ranges_[axis]) shape[axis] += range.size();
  }
  return shape;
}

const std::vector<Range>& Slice::ranges(int axis) const {
  return ranges_[checked_axis("Slice", global_shape_, axis)];
}

bool Slice::is_whole() const {
  return *this == Slice(global_shape_);
}

Shape Slice::global_coordinates(std::int64_t local_index) const {
  const Shape shape = local_shape();
  if (local_index < 0 || local_index >= numel(shape)) {
    refuse("Slice: a local tensor of shape ", shape, " has no element ", local_index);
  }
  Shape point = coordinates(shape, local_index);
  for (std::size_t axis = 0; axis < point.size(); ++axis) {
    auto range = ranges_[axis].begin();
    for (; point[axis] >= range->size(); ++range) point[axis] -= range->size();
    point[axis] += range->begin;
  }
  return point;
}

std::string to_string(const Slice& slice) {
  std::string out = "[";
  for (int axis = 0; axis < std::ssize(slice.global_shape()); ++axis) {
    const char* separator = axis == 0 ? "" : ", ";
    for (const Range range : slice.ranges(axis)) {
      out += text(separator, range.begin, ":", range.end);
      separator = "+";
    }
  }
  return text(out, "] of ", slice.global_shape());
}

std::ostream& operator<<(std::ostream& out, const Slice& slice) {
  return out << to_string(slice);
}

}  // namespace goldshard
