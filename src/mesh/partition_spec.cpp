#include <goldshard/mesh/partition_spec.hpp>

#include <set>

#include "core/text.hpp"

namespace goldshard {
namespace {

std::string describe(const AxisNames& axes) {
  if (axes.names.size() == 1) return axes.names.front();
  return text("{", listed(axes.names, {}, axes.names.size()), "}");
}

template <class... Pieces>
[[noreturn]] void refuse_spec(const PartitionSpec& spec, const Pieces&... pieces) {
  refuse("PartitionSpec ", to_string(spec), ": ", pieces...);
}

void check_spec(const Shape& shape, const PartitionSpec& spec) {
  if (spec.size() > shape.size()) {
    refuse_spec(spec, "it is longer than the shape ", shape, ", which has ", shape.size(),
                shape.size() == 1 ? " dimension" : " dimensions");
  }
  std::set<std::string> used;
  for (const AxisNames& axes : spec) {
    for (const std::string& name : axes.names) {
      if (!used.insert(name).second) refuse_spec(spec, "it names the axis \"", name, "\" twice");
    }
  }
}

int shard_count(const Mesh& mesh, const AxisNames& axes) {
  int count = 1;
  for (const std::string& name : axes.names) count *= mesh.size(name);
  return count;
}

// The numbers of the shards that `devices` hold of a dimension that `axes` cut.
std::set<int> shards_of(const std::vector<int>& devices, const Mesh& mesh, const AxisNames& axes) {
  std::set<int> shards;
  for (const int device : devices) {
    int shard = 0;
    for (const std::string& name : axes.names) {
      shard = shard * mesh.size(name) + mesh.coordinate(device, name);
    }
    shards.insert(shard);
  }
  return shards;
}

std::int64_t shard_size(const Shape& global, int dim, const Mesh& mesh, const PartitionSpec& spec) {
  const int count = shard_count(mesh, spec[dim]);
  if (global[dim] % count != 0) {
    refuse_spec(spec, "on the mesh ", to_string(mesh), " it cuts dimension ", dim, " into ", count,
                " shards, which does not divide the global shape ", global,
                "; pad the tensor, or describe uneven shards with Slice");
  }
  return global[dim] / count;
}

Slice slice_of(const std::vector<int>& devices, const Shape& global, const Mesh& mesh,
               const PartitionSpec& spec) {
  check_spec(global, spec);
  Slice slice(global);
  for (int dim = 0; dim < std::ssize(spec); ++dim) {
    const std::int64_t size = shard_size(global, dim, mesh, spec);
    std::vector<Range> ranges;
    for (const int shard : shards_of(devices, mesh, spec[dim])) {
      ranges.push_back({shard * size, (shard + 1) * size});
    }
    slice = slice.with(dim, ranges);
  }
  return slice;
}

// Into how many equal parts the hosts divide dimension `dim`.
std::int64_t host_parts(int dim, const Mesh& mesh, const PartitionSpec& spec) {
  std::set<std::set<int>> parts;
  for (int host = 0; host < mesh.world().size(); ++host) {
    parts.insert(shards_of(mesh.devices_of(host), mesh, spec[dim]));
  }
  // Together the parts hold every shard, so parts of this size cannot overlap.
  for (const std::set<int>& part : parts) {
    if (std::ssize(part) * std::ssize(parts) != shard_count(mesh, spec[dim])) {
      refuse_spec(spec, "on the mesh ", to_string(mesh), " the ", mesh.world().size(),
                  " hosts' parts of dimension ", dim, " overlap or differ in size, so its global",
                  " size cannot be inferred; give the global shape");
    }
  }
  return std::ssize(parts);
}

}  // namespace

std::string to_string(const PartitionSpec& spec) {
  std::string out;
  for (const AxisNames& axes : spec) out += text(out.empty() ? "" : ", ", describe(axes));
  return text("{", out, "}");
}

PartitionSpec replicated() {
  return {};
}

PartitionSpec fully_split(const Mesh& mesh) {
  PartitionSpec spec(1);
  for (const MeshAxis& axis : mesh.axes()) spec[0].names.push_back(axis.name);
  return spec;
}

PartitionSpec split_by_batch(const Mesh& mesh) {
  PartitionSpec spec(1);
  for (const MeshAxis& axis : mesh.axes()) {
    if (axis.name == "data" || axis.name == "fsdp") spec[0].names.push_back(axis.name);
    if (axis.name == "seq") spec.emplace_back(axis.name);
  }
  if (spec[0].names.empty()) {
    refuse("split_by_batch: the mesh ", to_string(mesh), " has no axis \"data\" or \"fsdp\"");
  }
  return spec;
}

Slice device_slice(const Shape& global, const Mesh& mesh, const PartitionSpec& spec, int device) {
  return slice_of({device}, global, mesh, spec);
}

Slice host_slice(const Shape& global, const Mesh& mesh, const PartitionSpec& spec, int host) {
  return slice_of(mesh.devices_of(host), global, mesh, spec);
}

Shape global_shape(const Shape& local, const Mesh& mesh, const PartitionSpec& spec) {
  check_spec(local, spec);
  Shape global = local;
  for (int dim = 0; dim < std::ssize(spec); ++dim) {
    global[dim] = numel({local[dim], host_parts(dim, mesh, spec)});
  }
  (void)device_slice(global, mesh, spec, 0);  // Refuses a shape that the spec does not divide.
  return global;
}

}  // namespace goldshard
