#include "train/digest.hpp"

#include "support/checks.hpp"
#include "support/jobs.hpp"
#include "train/trainer.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("a digest depends on names, shapes, places and bits, and not on the split") {
  const Tensor x({2, 2}, {1, 2, 0, 4});
  const std::string whole = digest_of("x", x);
  CHECK(whole == "8f82e402d6259107");  // From the formula in the docs, by a separate program.
  Digest parts;
  for (const Range columns : {Range{1, 2}, Range{0, 1}})
    parts.add("x", slice(x, 1, columns), Slice({2, 2}).with(1, columns));
  CHECK(parts.hex() == whole);
  CHECK(digest_of("y", x) != whole);
  CHECK(digest_of("x", reshape(x, {4})) != whole);
  CHECK(digest_of("x", transpose(x)) != whole);
  CHECK(digest_of("x", Tensor({2, 2}, {1, 2, -0.0, 4})) != whole);
}

// The bits are an interface. If one of these moves, so must `numerics_version`.
TEST_CASE("the built-in models train to their pinned digests") {
  struct Pin {
    const char* model;
    DType dtype;
    double dropout;
    std::string digest;
  };
  for (const Pin& pin : {Pin{"tiny-llama", DType::f32, 0, "2752c9a772736398"},
                         {"tiny-llama", DType::bf16, 0.1, "d6270bc042b74b79"},
                         {"tiny-llama", DType::f16, 0, "7ca4b8329d1699c1"},
                         {"tiny-gpt2", DType::f32, 0.1, "7dfa47d0d360d82d"},
                         {"tiny-gpt2", DType::bf16, 0, "94f3c3eff8c81bd4"},
                         {"tiny-gpt2", DType::f16, 0.1, "d31d77730dab1e33"}}) {
    Trainer trainer(
        job_of(pin.model, {.dtype = pin.dtype, .dropout = pin.dropout}, {.batch = 3, .seq = 12}),
        {}, Group());
    for (int step = 0; step < 20; ++step) trainer.step(step);
    Digest digest;
    for (const Traced& record : trainer.state()) digest.add(record.name, record.value);
    CHECK(digest.hex() == pin.digest);
  }
}

}  // namespace
}  // namespace goldshard::test
