// An embedding, a tied output layer and the loss, with the vocabulary split over three ranks.
#include <iostream>

#include <goldshard/goldshard.hpp>

#include "claim.hpp"

using namespace goldshard;

struct Outcome {
  Tensor losses;
  Shard gradient;
  std::vector<CommEvent> calls;
};

int main() {
  const Embedding table("table", 1000, 16);
  const Tensor ids = random_integers({24}, 1000, {.name = "ids"});
  const Tensor labels = random_integers({24}, 1000, {.name = "labels"});

  const Linear tied(table.weight());
  const Variable dense = cross_entropy(tied(tanh(table(ids))), labels);
  backward(sum(dense));

  const std::vector<Outcome> ranks = run_ranks(3, [&](const Group& group) {
    const VocabParallelEmbedding embed(table, group, {.split = Split::balanced});
    const auto head = ColumnParallelLinear::from_shards(Linear(embed.weight()), group);
    std::vector<CommEvent> calls;
    const CommObserver observer(group, [&](const CommEvent& call) { calls.push_back(call); });

    const Variable logits = head(tanh(embed(ids)));  // [24, 334 or 333]: never put together.
    const Variable losses = vocab_parallel_cross_entropy(logits, labels, group);
    backward(sum(losses));
    return Outcome{losses.value(), {embed.weight().grad(), embed.weight().slice()}, calls};
  });

  std::vector<Shard> gradient;
  for (const Outcome& rank : ranks) {
    std::cout << "rank " << gradient.size() << " holds " << to_string(rank.gradient.slice) << '\n';
    gradient.push_back(rank.gradient);
  }
  for (const CommEvent& call : ranks[0].calls) {
    std::cout << call.name << ' ' << to_string(call.shape) << ", " << call.sent_bytes << " bytes"
              << (call.tag.empty() ? "" : ": ") << call.tag << '\n';
  }
  claim("the losses are the dense ones", same_bits(ranks[2].losses, dense.value()));
  claim("so is the table's gradient", same_bits(assemble(gradient), table.weight().grad()));
}
