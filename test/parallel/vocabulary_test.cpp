#include <cmath>

#include <goldshard/parallel/regions.hpp>
#include <goldshard/parallel/vocabulary.hpp>

#include "support/gradients.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

struct Outcome {
  Tensor losses;
  Tensor gradient;
};

Outcome sharded_loss(const Tensor& values, const Tensor& labels, const Group& group,
                     double smoothing) {
  const Variable logits(values);
  const Variable losses =
      vocab_parallel_cross_entropy(scatter_to_region(logits, group, -1, Split::balanced), labels,
                                   group, {.label_smoothing = smoothing});
  backward(sum(losses));
  return {losses.value(), logits.grad()};
}

TEST_CASE("vocabulary-parallel cross-entropy has the dense bits") {
  for (const int ranks : {2, 3, 7}) {
    on_ranks(ranks, [](const Group& group) {
      const Variable logits(3 * noise({2, 3, 6}, 1, DType::bf16));
      const Tensor labels({2, 3}, {0, 5, -100, 3, 2, 2}, DType::i64);
      const Variable dense = cross_entropy(logits, labels, {.label_smoothing = 0.1});
      backward(sum(dense));
      const Outcome outcome = sharded_loss(logits.value(), labels, group, 0.1);
      CHECK(same_bits(outcome.losses, dense.value()));
      CHECK(same_bits(outcome.gradient, logits.grad()));
    });
  }
}

TEST_CASE("a vocabulary that does not divide is not padded") {
  for (const int ranks : {2, 4, 6}) {
    on_ranks(ranks, [](const Group& group) {
      CHECK(same_bits(sharded_loss(zeros({5}), zeros({}, DType::i64), group, 0).losses,
                      full({}, std::log(5.0))));
    });
  }
}

TEST_CASE("label smoothing is PyTorch's, over the whole vocabulary") {
  on_ranks(2, [](const Group& group) {
    const Tensor logits = log(Tensor({4}, {0.1, 0.2, 0.3, 0.4}));
    const Tensor label = full({}, 3, DType::i64);
    const Outcome outcome = sharded_loss(logits, label, group, 0.1);
    CHECK(outcome.losses.item() == doctest::Approx(0.975469).epsilon(1e-6));
    CHECK(relative_error(outcome.gradient, Tensor({4}, {0.075, 0.175, 0.275, -0.525})) < 1e-6);
    CHECK(all(is_finite(sharded_loss(logits * 1000, label, group, 0.1).losses)));
  });
}

TEST_CASE("a sharded embedding has its slice of the dense gradient") {
  on_ranks(3, [](const Group& group) {
    const Embedding dense("table", 8, 3);
    const VocabParallelEmbedding layer(dense, group, {.split = Split::balanced});
    const Tensor ids({7}, {0, 3, 4, 7, 3, 3, 7}, DType::i64);
    backward(dense(ids), noise({7, 3}));
    backward(layer(ids), noise({7, 3}));
    CHECK(same_bits(layer(ids).value(), take(dense.weight().value(), 0, ids)));
    CHECK(same_bits(layer.weight().grad(), slice(dense.weight().grad(), layer.weight().slice())));
  });
}

}  // namespace
}  // namespace goldshard::test
