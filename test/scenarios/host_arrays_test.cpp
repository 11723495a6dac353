// Host tensors become global arrays, are computed on, and come back. Each rank is a host.
#include <goldshard/mesh/global_array.hpp>

#include "support/checks.hpp"
#include "support/world.hpp"

namespace goldshard {
namespace {

using Batch = std::map<std::string, Tensor>;

// Drawn from the host's place in the global tensor, so hosts differ wherever the spec lets them.
Batch host_batch(const Shape& local, const Mesh& mesh, const PartitionSpec& spec) {
  const Slice own = host_slice(global_shape(local, mesh, spec), mesh, spec, mesh.world().rank());
  return {{"image", normal(own, {.name = "image"})},
          {"label", cast(1000 * uniform(own, {.name = "label"}), DType::i32)}};
}

void check_round_trip(const Shape& local, const Mesh& mesh, const PartitionSpec& spec) {
  INFO(to_string(local), " as ", to_string(spec), " on ", to_string(mesh));
  const Batch batch = host_batch(local, mesh, spec);

  const std::map<std::string, GlobalArray> x = host_to_global(batch, mesh, spec);
  std::map<std::string, GlobalArray> y;
  for (const auto& [name, array] : x) y.emplace(name, 2 * array);

  const Batch x_here = global_to_host(x);
  const Batch y_here = global_to_host(y);
  for (const auto& [name, tensor] : batch) {
    CHECK(tensor.shape() == local);
    CHECK(same_bits(x_here.at(name), tensor));
    CHECK(same_bits(y_here.at(name), 2 * tensor));
  }
  const Tensor whole = global_to_host(reshard(y.at("image"), replicated()));
  CHECK(same_bits(whole, 2 * normal(global_shape(local, mesh, spec), {.name = "image"})));
}

TEST_CASE("each host gets back its own x and 2x, over meshes, hosts, shapes and specs") {
  for (const int hosts : {1, 2, 4, 8}) {
    test::on_ranks(hosts, [](const Group& world) {
      for (const int model : {1, 2, 4, 8}) {
        const Mesh mesh(world, {{"data", -1}, {"model", model}},
                        {.devices_per_host = 8 / world.size()});
        for (const PartitionSpec& spec : {fully_split(mesh), replicated(), split_by_batch(mesh),
                                          PartitionSpec{{"model", "data"}}}) {
          check_round_trip({8}, mesh, spec);
          check_round_trip({16, 3}, mesh, spec);
        }
        check_round_trip({8, 8, 2}, mesh, {"data", "model"});
        check_round_trip({1, 8}, mesh, {{}, "model"});
      }
    });
  }
}

TEST_CASE("the global shape follows from the spec and the local shape") {
  test::on_ranks(2, [](const Group& world) {
    const Mesh mesh(world, {{"data", -1}, {"model", 2}}, {.devices_per_host = 2});
    const auto shape_under = [&](const PartitionSpec& spec) {
      return host_to_global(zeros({4, 6}), mesh, spec).shape();
    };
    CHECK(shape_under(fully_split(mesh)) == Shape{8, 6});  // Times the hosts, not the devices.
    CHECK(shape_under(split_by_batch(mesh)) == Shape{8, 6});
    CHECK(shape_under(replicated()) == Shape{4, 6});
    CHECK(shape_under({{}, "model"}) == Shape{4, 6});  // Each host has both halves.
    CHECK(shape_under({"model", "data"}) == Shape{4, 12});
  });
}

TEST_CASE("a spec that is too long, or that does not divide, is an error that says so") {
  test::on_ranks(2, [](const Group& world) {
    const Mesh mesh(world, {{"data", 2}, {"model", 2}}, {.devices_per_host = 2});
    CHECK_REFUSES(host_to_global(zeros({4}), mesh, {"data", "model"}),
                  "PartitionSpec {data, model}: it is longer than the shape [4]");
    const Batch batch{{"ids", zeros({1})}};
    CHECK_REFUSES(host_to_global(batch, mesh, fully_split(mesh)),
                  "into 4 shards, which does not divide the global shape [2]");
    CHECK_REFUSES(host_to_global(batch, mesh, fully_split(mesh)), "\"ids\" f32[1]");
  });
}

}  // namespace
}  // namespace goldshard
