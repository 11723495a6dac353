#include "mesh/blocks.hpp"

#include <algorithm>

namespace goldshard {

Slice common_block(const Slice& a, const Slice& b) {
  Slice common = a;
  for (int axis = 0; axis < std::ssize(a.global_shape()); ++axis) {
    const Range x = a.ranges(axis).front();
    const Range y = b.ranges(axis).front();
    const std::int64_t begin = std::max(x.begin, y.begin);
    common = common.with(axis, Range{begin, std::max(begin, std::min(x.end, y.end))});
  }
  return common;
}

Slice block_within(const Slice& held, const Slice& block) {
  Slice local(held.local_shape());
  for (int axis = 0; axis < std::ssize(held.global_shape()); ++axis) {
    const Range wanted = block.ranges(axis).front();
    std::int64_t before = 0;
    for (const Range range : held.ranges(axis)) {
      before += std::clamp<std::int64_t>(wanted.begin - range.begin, 0, range.size());
    }
    local = local.with(axis, Range{before, before + wanted.size()});
  }
  return local;
}

std::vector<Slice> blocks_of_host(const Shape& global, const Mesh& mesh, const PartitionSpec& spec,
                                  int host) {
  std::vector<Slice> blocks;
  for (const int device : mesh.devices_of(host)) {
    const Slice block = device_slice(global, mesh, spec, device);
    if (std::find(blocks.begin(), blocks.end(), block) == blocks.end()) blocks.push_back(block);
  }
  return blocks;
}

}  // namespace goldshard
