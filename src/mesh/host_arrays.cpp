#include <goldshard/mesh/global_array.hpp>

#include <string_view>

#include <goldshard/comm/collectives.hpp>

#include "core/text.hpp"
#include "mesh/blocks.hpp"
#include "tensor/set_up.hpp"

namespace goldshard {
namespace {

// The part of the global tensor that `local` is: on each dimension, all of it or this host's.
Slice part_passed(const Tensor& local, const Shape& global, const Mesh& mesh,
                  const PartitionSpec& spec) {
  Slice part = host_slice(global, mesh, spec, mesh.world().rank());
  const Shape own = part.local_shape();
  for (int dim = 0; dim < local.ndim() && dim < std::ssize(global); ++dim) {
    if (local.size(dim) == global[dim]) part = part.with(dim, Range{0, global[dim]});
  }
  if (local.shape() != part.local_shape()) {
    refuse("host_to_global: host ", mesh.world().rank(), " passed ", describe(local), ", but ",
           to_string(spec), " gives it ", own, " of ", global,
           "; each dimension must have one of these two sizes");
  }
  return part;
}

// Replicas that differ would otherwise go unnoticed until two hosts' results drift apart.
void check_replicas(const GlobalArray& x, std::string_view name) {
  Numbers own;
  for (const Shard& shard : x.shards()) own.push_back(fingerprint(shard.value));
  const std::string call =
      text("host_to_global of ", name, x.dtype(), x.shape(), " as ", to_string(x.spec()));
  const auto hashes =
      all_gather(Tensor::from_vector({std::ssize(own)}, own), x.mesh().world(), {.tag = call})
          .to_vector<std::int64_t>();

  std::map<std::string, int> first_holder;
  for (int device = 0; device < std::ssize(hashes); ++device) {
    const std::string part = to_string(device_slice(x.shape(), x.mesh(), x.spec(), device));
    const int first = first_holder.try_emplace(part, device).first->second;
    if (hashes[device] != hashes[first]) {
      throw CommError(text(call, ": hosts ", first / own.size(), " and ", device / own.size(),
                           " both hold ", part, ", but passed different values for it"));
    }
  }
}

GlobalArray spread(const Tensor& local, const Shape& global, const Mesh& mesh,
                   const PartitionSpec& spec, std::string_view name) {
  const Slice passed = part_passed(local, global, mesh, spec);
  // Views of a tensor that is larger than this host's part would keep all of it alive.
  const bool copy = passed != host_slice(global, mesh, spec, mesh.world().rank());
  std::vector<Tensor> values;
  for (const int device : mesh.local_devices()) {
    const Tensor view =
        slice(local, block_within(passed, device_slice(global, mesh, spec, device)));
    values.push_back(copy ? clone(view) : view);
  }
  GlobalArray x(global, mesh, spec, values);
  check_replicas(x, name);
  return x;
}

}  // namespace

GlobalArray host_to_global(const Tensor& local, const Mesh& mesh, const PartitionSpec& spec,
                           const HostToGlobalOptions& options) {
  const Shape global =
      options.global_shape ? *options.global_shape : global_shape(local.shape(), mesh, spec);
  return spread(local, global, mesh, spec, "");
}

std::map<std::string, GlobalArray> host_to_global(const std::map<std::string, Tensor>& locals,
                                                  const Mesh& mesh, const PartitionSpec& spec) {
  std::string names;
  for (const auto& entry : locals) names += text(" \"", entry.first, "\"");
  barrier(mesh.world(), {.tag = text("host_to_global of", names)});

  std::map<std::string, GlobalArray> arrays;
  for (const auto& [name, local] : locals) {
    const std::string label = text("\"", name, "\" ");
    try {
      const Shape global = global_shape(local.shape(), mesh, spec);
      arrays.emplace(name, spread(local, global, mesh, spec, label));
    } catch (const InputError& error) {
      refuse("host_to_global of ", label, describe(local), ": ", error.what());
    }
  }
  return arrays;
}

Tensor global_to_host(const GlobalArray& x) {
  const int host = x.mesh().world().rank();
  const Slice part = host_slice(x.shape(), x.mesh(), x.spec(), host);
  const std::vector<Slice> blocks = blocks_of_host(x.shape(), x.mesh(), x.spec(), host);
  if (std::ssize(blocks) * x.shards().front().value.numel() != numel(part.local_shape())) {
    refuse("global_to_host: under ", to_string(x.spec()), " the ", blocks.size(),
           " shards of host ", host, " leave gaps in ", to_string(part),
           "; read shards(), or reshard first");
  }
  std::vector<Shard> pieces;
  for (const Shard& shard : x.shards()) {
    pieces.push_back({shard.value, block_within(part, shard.slice)});
  }
  return assemble(pieces);
}

std::map<std::string, Tensor> global_to_host(const std::map<std::string, GlobalArray>& arrays) {
  std::map<std::string, Tensor> locals;
  for (const auto& [name, x] : arrays) locals.emplace(name, global_to_host(x));
  return locals;
}

}  // namespace goldshard
