#include <goldshard/comm/observer.hpp>

#include "comm/support.hpp"
#include "tensor/set_up.hpp"

namespace goldshard {
namespace {

TEST_CASE("every dtype travels unchanged") {
  run_ranks(3, [](const Group& world) {
    for (int code = 0; code <= static_cast<int>(DType::u64); ++code) {
      const Tensor all = cast(reshape(arange(6), {3, 2}), static_cast<DType>(code));
      CHECK(same_bits(all_gather(row(all, world.rank()), world), all));
      CHECK(
          same_bits(all_reduce(row(all, world.rank()), world, {.op = ReduceOp::max}), row(all, 2)));
    }
  });
}

TEST_CASE("empty tensors go through every collective, and the next call still pairs up") {
  run_ranks(4, [](const Group& world) {
    const Tensor x = zeros({2, 0, 3});
    const Shape& shape = x.shape();
    for (const Algorithm algorithm : all_algorithms) {
      CHECK(all_reduce(x, world, {.algorithm = algorithm}).shape() == shape);
      CHECK(reduce(x, world, {.algorithm = algorithm}).value_or(x).shape() == shape);
      CHECK(reduce_scatter(x, world, {.axis = 1, .algorithm = algorithm}).shape() == shape);
    }
    CHECK(broadcast(x, world).shape() == shape);
    CHECK(all_gather(x, world).shape() == Shape{4, 2, 0, 3});
    CHECK(gather(x, world).has_value() == world.is_main());
    CHECK(scatter(zeros({4, 2, 0, 3}), world).shape() == shape);
    CHECK(gather_tensor(x, world, 0).shape() == Shape{8, 0, 3});
    CHECK(scatter_tensor(x, world, 1).shape() == shape);
    CHECK(all_to_all(x, world, {.axis = 1}).shape() == shape);
    CHECK(all_reduce(ones({}), world).item() == 4);
  });
}

TEST_CASE("uneven pieces, one of them empty") {
  run_ranks(4, [](const Group& world) {
    const std::vector<std::int64_t> sizes{2, 2, 1, 0};
    const Tensor x = normal({3, 5}, {.seed = 1});
    const Tensor mine = slice(x, 1, range_of(sizes, world.rank()));
    CHECK(same_bits(scatter_tensor(x, world, -1, {.sizes = sizes}), mine));
    CHECK(same_bits(gather_tensor(mine, world, -1), x));
    CHECK(same_bits(reduce_scatter(x, world, {.axis = 1, .sizes = sizes}), mine * 4));
  });
}

TEST_CASE("all_to_all with counts of each rank's own") {
  const std::vector<std::vector<std::int64_t>> sizes{{1, 0, 2}, {0, 0, 0}, {2, 1, 1}};
  const std::vector<Tensor> inputs{Tensor({3}, {1, 2, 3}), Tensor(), Tensor({4}, {4, 5, 6, 7})};
  const std::vector<Tensor> results = run_ranks(3, [&](const Group& world) {
    return all_to_all(inputs[world.rank()], world, {.sizes = sizes[world.rank()]});
  });
  CHECK(results[0].to_vector() == std::vector<double>{1, 4, 5});
  CHECK(results[1].to_vector() == std::vector<double>{6});
  CHECK(results[2].to_vector() == std::vector<double>{2, 3, 7});
}

TEST_CASE("impossible cuts, roots and peers are refused") {
  run_ranks(2, [](const Group& world) {
    const Tensor x = ones({5});
    for (const Shape& sizes : {Shape{5}, Shape{2, 2}, Shape{6, -1}}) {
      CHECK_THROWS_WITH_AS((void)reduce_scatter(x, world, {.sizes = sizes}),
                           Contains("do not cut axis 0 of f32[5] into 2 pieces"), InputError);
    }
    CHECK_THROWS_WITH_AS((void)all_to_all(x, world), Contains("such as [3, 2]"), InputError);
    CHECK_THROWS_WITH_AS((void)scatter(x, world), Contains("one row for each of 2"), InputError);
    CHECK_THROWS_AS((void)gather_tensor(x, world, 1), InputError);
    CHECK_THROWS_WITH_AS((void)broadcast(x, world, {.root = 2}), Contains("root is 2"), InputError);
    CHECK_THROWS_WITH_AS((void)receive(world, -1), Contains("source is -1"), InputError);
    CHECK_THROWS_WITH_AS(send(x, world, world.rank()), Contains("names itself"), InputError);
  });
}

TEST_CASE("send_receive meets a separate send and receive, in either order") {
  run_ranks(2, [](const Group& world) {
    for (const bool sends_first : {false, true}) {
      if (world.is_main()) {
        CHECK(send_receive(ones({}), world, 1, 1, {"down"}, {"up"}).item() == 2);
        continue;
      }
      if (sends_first) send(full({}, 2), world, 0, {"up"});
      CHECK(receive(world, 0, {.tag = "down", .shape = Shape{}, .dtype = DType::f32}).item() == 1);
      if (!sends_first) send(full({}, 2), world, 0, {"up"});
    }
  });
}

TEST_CASE("split orders by key and then by rank, and nests") {
  run_ranks(6, [](const Group& world) {
    const Group half = world.split(world.rank() % 2, world.rank() >= 4 ? -1 : 0, "half");
    CHECK(half.members() == (world.rank() % 2 == 0 ? std::vector{4, 0, 2} : std::vector{5, 1, 3}));
    CHECK(half.members()[half.rank()] == world.rank());
    const Group inner = half.with_reduction(Reduction::rounded).split(half.rank() / 2);
    CHECK(inner.name() == (half.rank() < 2 ? "half/0" : "half/1"));
    CHECK(inner.reduction() == Reduction::rounded);
    CHECK(all_gather_list(std::string(half.rank(), 'x'), half, "x") ==
          std::vector<std::string>{"", "x", "xx"});
  });
}

TEST_CASE("traffic follows the ring's formulas, and an observer sees every call") {
  run_ranks(4, [](const Group& world) {
    std::vector<CommEvent> events;
    const CommObserver observer(world, [&](const CommEvent& event) { events.push_back(event); });
    const Group pair = world.split(world.rank() / 2, 0, "pair");
    const Tensor x = normal({100}, {.step = world.rank()});  // 400 bytes.
    (void)all_gather_list(std::string("text"), world, "x");
    (void)all_reduce(x, world, {.tag = "x"});
    (void)Sum(x).partial_over(world).round(DType::bf16);
    (void)Sum(x).partial_over(pair).round_scattered(DType::f32, pair, 0, {50, 50});
    (void)all_gather(x, world);
    (void)broadcast(x, world);
    pair.is_main() ? send(x, pair, 1) : (void)receive(pair, 0);

    const std::vector<std::pair<std::string, std::int64_t>> expected{
        {"all_reduce", 600},
        {"all_reduce", 300},
        {"reduce_scatter", 200},
        {"all_gather", 1200},
        {"broadcast", world.rank() == 3 ? 0 : 400},
        {pair.is_main() ? "send" : "receive", pair.is_main() ? 400 : 0}};
    REQUIRE(events.size() == expected.size());
    std::int64_t total = 0;
    for (std::size_t i = 0; i < events.size(); ++i) {
      CHECK(std::pair(events[i].name, events[i].sent_bytes) == expected[i]);
      CHECK(events[i].start <= events[i].end);
      if (i > 0) CHECK(events[i - 1].end <= events[i].start);
      total += events[i].sent_bytes;
    }
    CHECK(events[0].tag == "x");
    CHECK(events[2].group == "pair");
    CHECK(events[0].peer == std::nullopt);
    CHECK(events[5].peer == 1 - pair.rank());
    CHECK(world.traffic().sent_bytes == total);
  });
}

TEST_CASE("each observer hears the calls of its own lifetime") {
  run_ranks(2, [](const Group& world) {
    std::string heard;
    std::optional<CommObserver> first;
    first.emplace(world, [&](const CommEvent& event) { heard += "1" + event.tag; });
    {
      const CommObserver second(world, [&](const CommEvent& event) { heard += "2" + event.tag; });
      barrier(world, {.tag = "a"});
      first.reset();
      barrier(world, {.tag = "b"});
    }
    barrier(world, {.tag = "c"});
    CHECK(heard == "1a2a2b");
  });
}

TEST_CASE("a sum that is scattered along a middle axis is reported as it was passed") {
  run_ranks(2, [](const Group& world) {
    Shape shape;
    const CommObserver observer(world, [&](const CommEvent& event) { shape = event.shape; });
    const auto scatter_ones = [&](const Shape& of, int axis) {
      return Sum(ones(of)).partial_over(world).round_scattered(DType::f32, world, axis, {1, 1});
    };
    (void)scatter_ones({3, 2, 5}, 1);
    CHECK(shape == Shape{3, 2, 5});
    CHECK_THROWS_WITH_AS((void)scatter_ones({2, 2, 2}, world.rank()), Contains("axis 1"),
                         CommError);
  });
}

}  // namespace
}  // namespace goldshard
