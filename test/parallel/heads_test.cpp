#include <goldshard/nn/attention.hpp>
#include <goldshard/parallel/heads.hpp>

#include "support/gradients.hpp"
#include "support/world.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("four ranks attend with kv heads 0, 0, 1, 1, and each head has one owner") {
  on_ranks(4, [](const Group& group) {
    const HeadSplit heads(4, 2, group);
    CHECK(heads.used_kv_heads() == Range{group.rank() / 2, group.rank() / 2 + 1});
    CHECK(heads.owned_kv_heads().size() == 1 - group.rank() % 2);
  });
}

TEST_CASE("a shared kv head has one gradient over all its query heads") {
  for (const Shape& counts :
       {Shape{4, 2, 4}, {6, 2, 2}, {6, 2, 3}, {6, 2, 4}, {9, 3, 2}, {2, 1, 3}}) {
    on_ranks(static_cast<int>(counts[2]), [&](const Group& group) {
      const Tensor dy = noise({2, 5, counts[0], 4}, 4);
      const Variable q(noise(dy.shape(), 1));
      const Variable k(noise({2, 5, counts[1], 4}, 2));
      const Variable v(noise(k.shape(), 3));
      const Variable dense = attention(q, k, v);
      backward(dense, dy);

      const HeadSplit heads(counts[0], counts[1], group);
      const auto queries = [&](const Tensor& x) { return slice(x, 2, heads.query_heads()); };
      const auto owned = [&](const Tensor& x) { return slice(x, 2, heads.owned_kv_heads()); };
      const Variable my_q(queries(q.value()));
      const Variable my_k(owned(k.value()));
      const Variable my_v(owned(v.value()));
      const Variable keys = heads.for_each_query_head(my_k);
      const Variable out = attention(my_q, keys, heads.for_each_query_head(my_v));
      backward(out, queries(dy));
      CHECK(same_bits(out.value(), queries(dense.value())));
      CHECK(same_bits(my_q.grad(), queries(q.grad())));
      CHECK(same_bits(my_k.grad(), owned(k.grad())));
      CHECK(same_bits(my_v.grad(), owned(v.grad())));
    });
  }
}

}  // namespace
}  // namespace goldshard::test
