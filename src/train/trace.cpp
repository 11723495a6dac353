#include "train/trace.hpp"

#include <set>

#include <goldshard/comm/collectives.hpp>

#include "io/json.hpp"

namespace goldshard {
namespace {

// The names and slices of a trace, as [name, global shape, `slice_json`].
Tensor contents_of(const Trace& trace) {
  Json list = Json::array();
  for (const Traced& record : trace)
    list.push_back({record.name, record.slice.global_shape(), slice_json(record.slice)});
  const std::string json = list.dump();
  return Tensor::from_bytes({std::ssize(json)}, DType::u8, json.data(), std::ssize(json));
}

Slice slice_of(const Json& entry) {
  Slice slice(entry[1].get<Shape>());
  for (int axis = 0; axis < std::ssize(entry[2]); ++axis) {
    std::vector<Range> ranges;
    for (const Json& range : entry[2][axis]) ranges.push_back({range[0], range[1]});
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
