#include <goldshard/mesh/mesh.hpp>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/mesh/partition_spec.hpp>

#include "support/checks.hpp"

namespace goldshard {
namespace {

using Lists = std::vector<std::vector<int>>;

Mesh mesh_of_eight(std::vector<MeshAxis> axes) {
  return {Group(), std::move(axes), {.devices_per_host = 8}};
}

// For each host, the members of its group along `axis`.
Lists groups_along(const char* axis, int hosts, const std::vector<MeshAxis>& axes,
                   const MeshOptions& options = {}) {
  return run_ranks(hosts, [&](const Group& world) {
    const Mesh mesh(world, axes, options);
    return all_gather(full({}, world.rank()), mesh.group(axis)).to_vector<int>();
  });
}

TEST_CASE("a mesh infers one size") {
  CHECK(to_string(mesh_of_eight({{"data", -1}, {"model", 2}})) == "(data=4, model=2)");
  CHECK(mesh_of_eight({{"data", 2}, {"model", -1}}).size("model") == 4);
  CHECK(mesh_of_eight({{"data", -1}}) == mesh_of_eight({{"data", 8}}));
}

TEST_CASE("a mesh refuses a grid that is not its devices") {
  CHECK_REFUSES(mesh_of_eight({{"a", 3}, {"b", -1}}), "(a=3, b=-1) does not fit 8 devices");
  CHECK_REFUSES(mesh_of_eight({{"a", 3}, {"b", 3}}), "does not fit 8 devices");
  CHECK_REFUSES(mesh_of_eight({{"a", 1 << 30}, {"b", 1 << 30}, {"c", 1 << 30}}), "does not fit");
  CHECK_REFUSES(mesh_of_eight({{"a", -1}, {"b", -1}}), "one that may be -1");
  CHECK_REFUSES(mesh_of_eight({{"a", 0}, {"b", -1}}), "must be positive");
  CHECK_REFUSES(mesh_of_eight({{"a", 2}, {"a", 4}}), "a name of its own");
  CHECK_REFUSES(Mesh(Group(), {{"a", -1}}, {.devices_per_host = 0}), "devices_per_host = 0");
  CHECK_REFUSES(Mesh(Group(), {{"a", 2}}, {.devices_per_host = 2, .device_order = {1, 1}}),
                "each of the 2 devices once");
  CHECK_REFUSES(mesh_of_eight({{"a", 8}}).group("b"), "(a=8) has no axis \"b\"");
  CHECK_REFUSES(mesh_of_eight({{"a", 8}}).coordinate(8, "a"), "no device 8");
  CHECK_REFUSES(mesh_of_eight({{"a", 8}}).devices_of(1), "no host 1");
}

TEST_CASE("hosts that describe different meshes get an error") {
  const auto disagree = [](const Group& world) {
    (void)Mesh(world, {{"data", world.is_main() ? 1 : 2}, {"model", -1}});
  };
  CHECK_THROWS_WITH_AS(run_ranks(2, disagree), doctest::Contains("(data=2, model=1)"), CommError);
}

TEST_CASE("an axis's group is a line of the mesh, in the order of its coordinates") {
  const std::vector<MeshAxis> axes{{"data", 2}, {"model", 3}};
  CHECK(groups_along("data", 6, axes) == Lists{{0, 3}, {1, 4}, {2, 5}, {0, 3}, {1, 4}, {2, 5}});
  CHECK(groups_along("model", 6, axes, {.device_order = {5, 0, 3, 2, 4, 1}}) ==
        Lists{{5, 0, 3}, {2, 4, 1}, {2, 4, 1}, {5, 0, 3}, {2, 4, 1}, {5, 0, 3}});
}

TEST_CASE("hosts with several devices are grouped by the lines that they share") {
  const MeshOptions pairs{.devices_per_host = 2};
  CHECK(groups_along("model", 2, {{"data", 2}, {"model", 2}}, pairs) == Lists{{0}, {1}});
  CHECK(groups_along("data", 4, {{"data", 2}, {"model", 4}}, pairs) ==
        Lists{{0, 2}, {1, 3}, {0, 2}, {1, 3}});
  // Host 1 has a device on each line, which joins hosts 0 and 2.
  CHECK(groups_along("model", 3, {{"data", 2}, {"model", 3}}, pairs)[0].size() == 3);
}

TEST_CASE("specs read as they are written") {
  CHECK(to_string(PartitionSpec{"data", "model"}) == "{data, model}");
  CHECK(to_string(PartitionSpec{{"data", "model"}}) == "{{data, model}}");
  CHECK(to_string(PartitionSpec{{}, "model"}) == "{{}, model}");

  const Mesh mesh = mesh_of_eight({{"seq", 2}, {"fsdp", 2}, {"model", 1}, {"data", 2}});
  CHECK(fully_split(mesh) == PartitionSpec{{"seq", "fsdp", "model", "data"}});
  CHECK(split_by_batch(mesh) == PartitionSpec{{"fsdp", "data"}, "seq"});
  CHECK_REFUSES(split_by_batch(mesh_of_eight({{"model", 8}})), "no axis \"data\" or \"fsdp\"");
  CHECK_REFUSES(device_slice({4, 4}, mesh, {"data", "data"}, 0), "axis \"data\" twice");
  CHECK_REFUSES(device_slice({4, 4}, mesh, {"expert"}, 0), "no axis \"expert\"");
}

// Each shard, gathered over `groups` in turn, must give back exactly the 5 rows.
void check_five_rows(const Slice& part, const std::vector<Group>& groups) {
  const Tensor dense = normal({5, 3}, {.seed = 1});
  Tensor x = slice(dense, part);
  for (const Group& group : groups) x = gather_tensor(x, group, 0);
  CHECK(same_bits(x, dense));
}

TEST_CASE("uneven shards, an empty one among them, go through Slice instead of a spec") {
  const auto parts = run_ranks(4, [](const Group& world) {
    const Slice whole({5, 3});
    const Slice by_sizes = whole.with(0, range_of({2, 2, 1, 0}, world.rank()));
    check_five_rows(by_sizes, {world});

    const Mesh mesh(world, {{"data", 2}, {"model", 2}});
    const Group& data = mesh.group("data");
    const Group& model = mesh.group("model");
    const Slice outer = whole.with(0, range_of({4, 1}, data.rank()));
    const Slice by_axes = outer.narrow(0, balanced_range(outer.local_shape()[0], 2, model.rank()));
    check_five_rows(by_axes, {model, data});
    CHECK(by_axes == by_sizes);
    CHECK_REFUSES(device_slice({5, 3}, mesh, fully_split(mesh), 0), "uneven shards with Slice");
    return Shard{slice(normal({5, 3}, {.seed = 1}), by_sizes), by_sizes};
  });
  CHECK(to_string(parts[2].slice) == "[4:5, 0:3] of [5, 3]");
  CHECK(to_string(parts[3].slice) == "[5:5, 0:3] of [5, 3]");
  CHECK(same_bits(assemble(parts), normal({5, 3}, {.seed = 1})));
}

}  // namespace
}  // namespace goldshard
