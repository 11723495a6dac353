#include "train/trace.hpp"

#include <nlohmann/json.hpp>
#include <set>

#include <goldshard/comm/collectives.hpp>

#include "core/text.hpp"

namespace goldshard {
namespace {

using Json = nlohmann::json;

// The names and slices of a trace, as [name, global shape, [[begin, end], ...] for each axis].
Tensor contents_of(const Trace& trace) {
  Json list = Json::array();
  for (const Traced& record : trace) {
    Json entry = Json::array({record.name, record.slice.global_shape()});
    for (int axis = 0; axis < record.value.ndim(); ++axis) {
      entry.push_back(Json::array());
      for (const Range range : record.slice.ranges(axis))
        entry.back().push_back({range.begin, range.end});
    }
    list.push_back(std::move(entry));
  }
  const std::string json = list.dump();
  return Tensor::from_bytes({std::ssize(json)}, DType::u8, json.data(), std::ssize(json));
}

Slice slice_of(const Json& entry) {
  Slice slice(entry[1].get<Shape>());
  for (int axis = 0; axis + 2 < static_cast<int>(entry.size()); ++axis) {
    std::vector<Range> ranges;
    for (const Json& range : entry[axis + 2]) ranges.push_back({range[0], range[1]});
    slice = slice.with(axis, ranges);
  }
  return slice;
}

}  // namespace

void collect(const Trace& mine, const Group& world,
             const std::function<void(const Traced&, const Origin&)>& visit) {
  if (!world.is_main()) {
    send(contents_of(mine), world, 0, {.tag = "trace"});
    for (const Traced& record : mine) send(record.value, world, 0, {.tag = record.name});
    return;
  }

  std::set<std::string> seen;
  const auto hand_on = [&](const Traced& record, int rank) {
    visit(record, {rank, !seen.insert(record.name + to_string(record.slice)).second});
  };
  for (const Traced& record : mine) hand_on(record, 0);
  for (int rank = 1; rank < world.size(); ++rank) {
    const auto bytes = receive(world, rank, {.tag = "trace"}).to_vector<std::uint8_t>();
    // nlohmann/json 3.11.2 cannot read other bytes than chars under libc++.
    for (const Json& entry : Json::parse(std::string(bytes.begin(), bytes.end()))) {
      const std::string name = entry[0];
      hand_on({name, receive(world, rank, {.tag = name}), slice_of(entry)}, rank);
    }
  }
}

}  // namespace goldshard
