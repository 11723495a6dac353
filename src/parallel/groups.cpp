#include <goldshard/parallel/groups.hpp>

#include "core/text.hpp"

namespace goldshard {

ParallelGroups make_parallel_groups(const Group& world, const ParallelSizes& sizes) {
  if (sizes.tensor < 1 || sizes.data < 1 || sizes.pipeline < 1 ||
      numel({sizes.tensor, sizes.data, sizes.pipeline}) != world.size()) {
    refuse("a layout of ", sizes.tensor, " tensor, ", sizes.data, " data and ", sizes.pipeline,
           " pipeline ranks does not fit a world of ", world.size());
  }
  // The ranks along an axis are those that differ only in its index.
  const auto along = [&](int stride, int size, const char* name) {
    return world.split(world.rank() - world.rank() / stride % size * stride, 0, name);
  };
  ParallelGroups groups{.world = world,
                        .tensor = along(1, sizes.tensor, "tp"),
                        .data = along(sizes.tensor, sizes.data, "dp"),
                        .pipeline = along(sizes.tensor * sizes.data, sizes.pipeline, "pp")};
  const int stage = groups.pipeline.rank();
  groups.ends = groups.pipeline.split(stage + 1 == sizes.pipeline ? 0 : stage, 0, "ends");
  return groups;
}

}  // namespace goldshard
