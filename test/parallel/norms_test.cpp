#include <goldshard/nn/functions.hpp>
#include <goldshard/parallel/norms.hpp>
#include <goldshard/parallel/sharding.hpp>

#include "support/gradients.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("a norm across ranks has the dense bits, even if some hold no feature") {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const int ranks : {1, 2, 3, 7}) {
      on_ranks(ranks, [&](const Group& group) {
        const Tensor dy = cast(noise({2, 3, 5}, 3), dtype);
        const Variable x(cast(noise(dy.shape(), 1), dtype));
        const Parameter weight("gain", noise({5}, 2), {.dtype = dtype});
        const Variable dense = rms_norm(x, weight, 0.1);
        backward(dense, dy);

        const Range mine = balanced_range(5, ranks, group.rank());
        const Variable my_x(slice(x.value(), 2, mine));
        const Parameter my_weight = shard_of(weight, group, 0, {mine});
        const Variable y = sharded_rms_norm(my_x, my_weight, group, 0.1);
        backward(y, slice(dy, 2, mine));
        CHECK(same_bits(y.value(), slice(dense.value(), 2, mine)));
        CHECK(same_bits(my_x.grad(), slice(x.grad(), 2, mine)));
        CHECK(same_bits(my_weight.grad(), slice(weight.grad(), 0, mine)));
      });
    }
  }
}

TEST_CASE("a norm across ranks refuses a weight that is not split over them") {
  on_ranks(2, [](const Group& group) {
    CHECK_REFUSES(sharded_rms_norm(constant(ones({3})), Parameter("gain", ones({3})), group),
                  "gain");
  });
}

}  // namespace
}  // namespace goldshard::test
