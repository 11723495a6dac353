#include <goldshard/mesh/global_array.hpp>

#include <goldshard/comm/run_ranks.hpp>

#include "support/checks.hpp"

namespace goldshard {
namespace {

Mesh data_by_two(const Group& world, int devices_per_host) {
  return {world, {{"data", -1}, {"model", 2}}, {.devices_per_host = devices_per_host}};
}

GlobalArray spread(const Tensor& dense, const Mesh& mesh, const PartitionSpec& spec) {
  return host_to_global(dense, mesh, spec, {.global_shape = dense.shape()});
}

void check_holds(const GlobalArray& x, const Tensor& dense) {
  for (const Shard& shard : x.shards()) CHECK(same_bits(shard.value, slice(dense, shard.slice)));
}

TEST_CASE("a host's rows are interleaved with the other's when the minor axis crosses hosts") {
  run_ranks(2, [](const Group& world) {
    const Tensor local = arange(4) + 10 * world.rank();
    const GlobalArray x = host_to_global(local, data_by_two(world, 2), {{"model", "data"}});
    check_holds(x, Tensor({8}, {0, 1, 10, 11, 2, 3, 12, 13}, DType::i64));
    CHECK(same_bits(global_to_host(x), local));
  });
}

TEST_CASE("hosts whose parts overlap need the global shape") {
  run_ranks(2, [](const Group& world) {
    const Mesh mesh = data_by_two(world, 3);
    const Tensor own = arange(4) + 2 * world.rank();
    const HostToGlobalOptions six{.global_shape = Shape{6}};
    CHECK_REFUSES(host_to_global(own, mesh, {"data"}), "give the global shape");
    CHECK_REFUSES(host_to_global(arange(3), mesh, {"data"}, six), "gives it [4] of [6]");
    CHECK_REFUSES(host_to_global(zeros({4, 1}), mesh, {"data"}, six), "passed f32[4, 1]");
    check_holds(host_to_global(own, mesh, {"data"}, six), arange(6));
    CHECK(same_bits(global_to_host(spread(arange(6), mesh, {"data"})), own));
    CHECK_REFUSES(global_to_host(spread(zeros({3, 2}), mesh, {"data", "model"})), "leave gaps");
  });
}

void check_all_hosts_fail(const char* words, const std::function<void(const Mesh&, int)>& fn) {
  const auto body = [&](const Group& world) { fn(data_by_two(world, 1), world.rank()); };
  CHECK_THROWS_WITH_AS(run_ranks(4, body), doctest::Contains(words), CommError);
}

TEST_CASE("hosts that disagree are caught") {
  check_all_hosts_fail("hosts 2 and 3 both hold [2:4] of [4]", [](const Mesh& mesh, int host) {
    (void)host_to_global(full({2}, host == 3 ? -0.0 : 0.0), mesh, {"data"});
  });
  check_all_hosts_fail("f32[12] as {data}", [](const Mesh& mesh, int host) {
    (void)host_to_global(zeros({host == 1 ? 6 : 2}), mesh, {"data"});
  });
  check_all_hosts_fail("labels", [](const Mesh& mesh, int host) {
    std::map<std::string, Tensor> batch{{"ids", zeros({2})}};
    if (host == 2) batch["labels"] = zeros({2});
    (void)host_to_global(batch, mesh, {"data"});
  });
  check_all_hosts_fail("to {model}", [](const Mesh& mesh, int host) {
    (void)reshard(spread(zeros({4}), mesh, {}), {host == 0 ? "model" : "data"});
  });
}

TEST_CASE("elementwise work on global arrays has the dense bits") {
  const Tensor a = normal({4, 6}, {.seed = 1});
  const Tensor b = normal({4, 6}, {.seed = 2});
  run_ranks(2, [&](const Group& world) {
    const Mesh mesh = data_by_two(world, 2);
    const GlobalArray x = spread(a, mesh, {"model"});
    const GlobalArray y = spread(b, mesh, {"model", {}});
    check_holds((1 - x) * y + x / 3, (1 - a) * b + a / 3);
    check_holds(elementwise(x, sigmoid), sigmoid(a));
    check_holds(elementwise(x, y, less), less(a, b));
    CHECK_REFUSES(x + spread(b, mesh, {"data"}), "reshard changes a spec");
    CHECK_REFUSES(elementwise(x, [](const Tensor& t) { return sum(t, 1); }),
                  "needs f32[2, 6], not f32[2]");
    CHECK_REFUSES(GlobalArray({4, 6}, mesh, {}, {a}), "1 tensors for 2 local devices");
  });
}

TEST_CASE("resharding from any spec to any other keeps every value in its place") {
  const std::vector<PartitionSpec> specs{{},
                                         {"data"},
                                         {{}, "model"},
                                         {"data", "model"},
                                         {"model", {}, "data"},
                                         {{"data", "model"}},
                                         {{}, {"model", "data"}}};
  for (const Shape& shape : {Shape{6, 12, 3}, Shape{6, 0, 3}}) {
    const Tensor dense = cast(normal(shape, {.seed = 3}), DType::bf16);
    for (const int hosts : {1, 2, 3, 6}) {
      run_ranks(hosts, [&](const Group& world) {
        const Mesh mesh = data_by_two(world, 6 / hosts);
        for (const PartitionSpec& from : specs) {
          const GlobalArray x = spread(dense, mesh, from);
          for (const PartitionSpec& to : specs) {
            INFO(hosts, " hosts, from ", to_string(from), " to ", to_string(to));
            const GlobalArray y = reshard(x, to);
            CHECK(y.shards()[0].slice == device_slice(shape, mesh, to, mesh.local_devices()[0]));
            check_holds(y, dense);
          }
        }
      });
    }
  }
}

TEST_CASE("resharding sends only what a host lacks, and that once") {
  run_ranks(2, [](const Group& world) {
    const Mesh mesh = data_by_two(world, 2);
    const auto bytes = [&](const PartitionSpec& from, const PartitionSpec& to) {
      const GlobalArray x = spread(ones({8, 8}), mesh, from);
      const std::int64_t before = world.traffic().sent_bytes;
      (void)reshard(x, to);
      return world.traffic().sent_bytes - before;
    };
    CHECK(bytes({}, {"data"}) == 0);
    CHECK(bytes({"model"}, {}) == 0);
    CHECK(bytes({"data"}, {}) == 4 * 8 * 4);
    CHECK(bytes({"data"}, {{}, "data"}) == 4 * 4 * 4);
  });
}

}  // namespace
}  // namespace goldshard
