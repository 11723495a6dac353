// A vocabulary-parallel embedding, after FastDeploy.

#include <goldshard/parallel/vocabulary.hpp>

#include "support/checks.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

// Holds 20 lookups under each algorithm to a plain `take`.
void check_lookups(const Tensor& table, const std::vector<Tensor>& cases, const Group& group) {
  const Parameter shard = parameter_from_shard(
      "table", slice(table, 0, shard_ranges(table.size(0), group)[0]), group, 0);
  for (const Algorithm algorithm : {Algorithm::exact, Algorithm::ring, Algorithm::tree,
                                    Algorithm::one_shot, Algorithm::two_shot}) {
    const auto layer =
        VocabParallelEmbedding::from_shards(Embedding(shard), group, {.algorithm = algorithm});
    for (const Tensor& ids : cases) {
      const Tensor expected = take(table, 0, ids);
      for (int run = 0; run < 20; ++run) CHECK(same_bits(layer(ids).value(), expected));
    }
  }
}

TEST_CASE("a masked lookup and an all-reduce equal the dense lookup") {
  const Tensor drawn = normal({1024, 256}, {.seed = 1});
  const Tensor table = select(equal(arange(256), 7), -0.0, drawn);
  for (const int ranks : {2, 4}) {
    const std::int64_t edge = 1024 / ranks;
    const std::vector cases{arange(8),
                            arange({1016, 1024}),
                            random_integers({128}, 1024, {.seed = 2}),
                            arange({edge - 2, edge + 2}),
                            arange({700, 701}),
                            random_integers({16}, edge, {.seed = 3}),
                            1023 - random_integers({16}, edge, {.seed = 4})};
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
      on_ranks(ranks, [&](const Group& group) { check_lookups(cast(table, dtype), cases, group); });
    }
  }
}

TEST_CASE("so they do at the size of a real vocabulary") {
  const Tensor table =
      cast(normal({32000, 1}, {.seed = 1}) + normal({512}, {.seed = 2}), DType::bf16);
  for (const int ranks : {2, 4}) {
    on_ranks(ranks, [&](const Group& group) {
      check_lookups(table, {random_integers({1024}, 32000, {.seed = 3})}, group);
    });
  }
}

TEST_CASE("an id out of range is the same error at every rank count") {
  for (const int ranks : {1, 2, 4}) {
    on_ranks(ranks, [](const Group& group) {
      const VocabParallelEmbedding layer(Embedding("table", 8, 4), group);
      CHECK_THROWS_WITH_AS(
          (void)layer(Tensor({2}, {0, 8}, DType::i64)),
          "token id 8 at position [1] is out of range: the vocabulary has 8 tokens", InputError);
      CHECK_REFUSES(layer(Tensor({1}, {-1}, DType::i64)), "token id -1 at position [0]");
    });
  }
}

}  // namespace
}  // namespace goldshard::test
