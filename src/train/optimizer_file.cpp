#include "train/optimizer_file.hpp"

#include <algorithm>
#include <iterator>

#include "core/text.hpp"

namespace goldshard {

Trace optimizer_records(const Optimizer& optimizer) {
  Trace records;
  for (const auto& [name, state] : optimizer.state().parameters) {
    for (const auto& [key, value] : state.tensors) {
      records.push_back({text(name, ".", key), value, state.slice});
    }
    records.push_back({name + ".step", Tensor::from_vector({}, std::vector{state.step}), Slice()});
  }
  return records;
}

Tensor gather_whole(const Trace& mine, const std::string& name, const Group& world) {
  Trace named;
  std::copy_if(mine.begin(), mine.end(), std::back_inserter(named),
               [&](const Traced& record) { return record.name == name; });
  std::vector<Shard> shards;
  collect(named, world, [&](const Traced& record, const Origin& origin) {
    if (!origin.is_replica) shards.push_back({record.value, record.slice});
  });
  return world.is_main() ? assemble(shards) : Tensor();
}

void load_optimizer(Optimizer& optimizer, const SafetensorsReader& file, double loss_scale) {
  OptimizerState loaded = optimizer.state();
  loaded.loss_scale = loss_scale;
  for (auto& [name, state] : loaded.parameters) {
    for (auto& [key, value] : state.tensors) value = file.read(text(name, ".", key), state.slice);
    state.step = file.read(name + ".step", Slice()).to_vector<std::int64_t>()[0];
  }
  optimizer.load_state(loaded);
}

}  // namespace goldshard
