#include <goldshard/goldshard.hpp>

#include "support/gradients.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("ranks that write to one variable or parameter get an error that names it") {
  const Linear shared("shared", 4, 4);
  const Variable x(noise({2, 4}));
  const auto train = [&](const Group&) { backward(sum(shared(constant(x.value())))); };
  CHECK_REFUSES(run_ranks(4, train), "shares the parameter \"shared.");

  const auto differentiate = [&](const Group& group) {
    backward(sum(ColumnParallelLinear(shared, group)(x)));
    return x.grad();
  };
  CHECK_REFUSES(run_ranks(2, differentiate), "shares input, f32[2, 4], with rank");

  const auto optimize = [&](const Group& group) { Zero1(shared.parameters(), group, Sgd{}); };
  CHECK_REFUSES(run_ranks(2, optimize), "make it inside the function that run_ranks calls");
}

TEST_CASE("ranks may all read a layer, and one rank of each world may train it") {
  const Linear shared("shared", 1, 1);
  for (const int trainer : {0, 1}) {
    run_ranks(2, [&](const Group& group) {
      const Variable y = shared(constant(ones({1})));
      if (group.rank() == trainer) backward(y);
    });
  }
  CHECK(shared.bias()->grad().item() == 2);
}

}  // namespace
}  // namespace goldshard::test
