#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/mesh/global_array.hpp>

#include "support/checks.hpp"

namespace goldshard {
namespace {

struct JaxMesh {
  int hosts;
  std::vector<MeshAxis> axes;
  std::vector<int> device_order;
};

struct JaxShard {
  Range rows;
  Range columns;
  int first;  // The index of its first element in the host's tensor.
};

struct JaxCase {
  int mesh;
  const char* rows;  // The axes that cut this dimension, one letter each.
  const char* columns;
  std::int64_t shape[2];  // Zeros if JAX cannot infer it.
  JaxShard devices[8];
};

#include "fixtures/jax_meshes.inc"

AxisNames axes_named(std::string_view letters) {
  AxisNames axes;
  for (const char letter : letters) axes.names.emplace_back(1, letter);
  return axes;
}

void check_against_jax(const Mesh& mesh, const JaxCase& jax) {
  const PartitionSpec spec{axes_named(jax.rows), axes_named(jax.columns)};
  INFO(to_string(mesh), " as ", to_string(spec), " on host ", mesh.world().rank());
  const Tensor local = reshape(arange(numel(jax_local_shape)), jax_local_shape);
  if (jax.shape[0] == 0) {
    CHECK_REFUSES(global_shape(local.shape(), mesh, spec), "cannot be inferred");
    return;
  }
  const Shape shape = global_shape(local.shape(), mesh, spec);
  CHECK(shape == Shape{jax.shape[0], jax.shape[1]});
  const std::vector<Shard> shards = host_to_global(local, mesh, spec).shards();
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const JaxShard& expected = jax.devices[mesh.local_devices()[i]];
    CHECK(shards[i].slice == Slice(shape).with(0, expected.rows).with(1, expected.columns));
    CHECK(shards[i].value.to_vector()[0] == expected.first);
  }
}

TEST_CASE("global shapes, each device's slice and its source are those of JAX") {
  for (int index = 0; index < std::ssize(jax_meshes); ++index) {
    const JaxMesh& jax = jax_meshes[index];
    run_ranks(jax.hosts, [&](const Group& world) {
      const int devices = static_cast<int>(jax.device_order.size());
      const Mesh mesh(world, jax.axes, {devices / jax.hosts, jax.device_order});
      for (const JaxCase& one : jax_cases) {
        if (one.mesh == index) check_against_jax(mesh, one);
      }
    });
  }
}

}  // namespace
}  // namespace goldshard
