#include <goldshard/parallel/groups.hpp>

#include <algorithm>

#include "core/text.hpp"

namespace goldshard {

ParallelGroups make_parallel_groups(const Group& world, const ParallelSizes& sizes) {
  if (std::min({sizes.tensor, sizes.data, sizes.pipeline, sizes.context}) < 1 ||
      numel({sizes.tensor, sizes.data, sizes.pipeline, sizes.context}) != world.size()) {
    refuse("a layout of ", sizes.tensor, " tensor, ",
           sizes.context == 1 ? "" : text(sizes.context, " context, "), sizes.data, " data and ",
           sizes.pipeline, " pipeline ranks does not fit a world of ", world.size());
  }
  const int data = sizes.data * sizes.context;
  if (sizes.expert < 1 || data % sizes.expert != 0)
    refuse(sizes.expert, " expert ranks do not divide the ", data, " data and context ranks");
  // The ranks along an axis are those that differ only in its index.
  const auto along = [&](int stride, int size, const char* name) {
    return world.split(world.rank() - world.rank() / stride % size * stride, 0, name);
  };
  ParallelGroups groups{.world = world,
                        .tensor = along(1, sizes.tensor, "tp"),
                        .data = along(sizes.tensor, data, sizes.context == 1 ? "dp" : "dp+cp"),
                        .pipeline = along(sizes.tensor * data, sizes.pipeline, "pp")};
  groups.samples = groups.expert_data = groups.data;
  if (sizes.context > 1) {
    groups.context = along(sizes.tensor, sizes.context, "cp");
    groups.samples = along(sizes.tensor * sizes.context, sizes.data, "dp");
  }
  if (sizes.expert > 1) {
    groups.expert = along(sizes.tensor, sizes.expert, "ep");
    groups.expert_data = along(sizes.tensor * sizes.expert, data / sizes.expert, "edp");
  }
  const int stage = groups.pipeline.rank();
  groups.ends = groups.pipeline.split(stage + 1 == sizes.pipeline ? 0 : stage, 0, "ends");
  return groups;
}

}  // namespace goldshard
