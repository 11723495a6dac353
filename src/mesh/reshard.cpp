// Resharding is one all-to-all. Every host works out the same plan from the two specs: a new block
// is made of its overlaps with the old blocks, and each overlap comes from one host that holds it.
// An all-gather, a transpose of the split and a plain local slice are all cases of that.
#include <algorithm>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/mesh/global_array.hpp>

#include "core/text.hpp"
#include "mesh/blocks.hpp"

namespace goldshard {
namespace {

struct Source {
  Slice block;
  std::vector<int> hosts;

  // Asks the receiver itself if possible, and otherwise spreads the load over the replicas.
  [[nodiscard]] int sender_for(int receiver) const {
    const bool has_it = std::binary_search(hosts.begin(), hosts.end(), receiver);
    return has_it ? receiver : hosts[receiver % hosts.size()];
  }
};

// Elements that go from an old block to a new one.
struct Piece {
  Slice part;
  Slice from;
  Slice to;
};

std::vector<Source> sources_of(const GlobalArray& x) {
  std::vector<Source> sources;
  for (int host = 0; host < x.mesh().world().size(); ++host) {
    for (const Slice& block : blocks_of_host(x.shape(), x.mesh(), x.spec(), host)) {
      auto found = std::find_if(sources.begin(), sources.end(),
                                [&](const Source& source) { return source.block == block; });
      if (found == sources.end()) found = sources.insert(found, Source{block});
      found->hosts.push_back(host);
    }
  }
  return sources;
}

// What `sender` gives towards the `wanted` blocks of `receiver`, in the order in which it travels.
std::vector<Piece> pieces_between(int sender, int receiver, const std::vector<Source>& sources,
                                  const std::vector<Slice>& wanted) {
  std::vector<Piece> pieces;
  for (const Source& source : sources) {
    if (source.sender_for(receiver) != sender) continue;
    for (const Slice& block : wanted) {
      const Slice part = common_block(source.block, block);
      if (numel(part.local_shape()) > 0) pieces.push_back({part, source.block, block});
    }
  }
  return pieces;
}

// Sends each host its pieces, and returns what arrives, flat and in the senders' order.
Tensor exchange_pieces(const GlobalArray& x, PartitionSpec spec,
                       const std::vector<Source>& sources) {
  const Group& world = x.mesh().world();
  std::vector<Tensor> outgoing{zeros({0}, x.dtype())};
  std::vector<std::int64_t> sizes(world.size(), 0);
  for (int host = 0; host < world.size(); ++host) {
    const std::vector<Slice> wanted = blocks_of_host(x.shape(), x.mesh(), spec, host);
    for (const Piece& piece : pieces_between(world.rank(), host, sources, wanted)) {
      const auto held = std::find_if(x.shards().begin(), x.shards().end(),
                                     [&](const Shard& shard) { return shard.slice == piece.from; });
      outgoing.push_back(reshape(slice(held->value, block_within(piece.from, piece.part)), {-1}));
      sizes[host] += outgoing.back().numel();
    }
  }
  spec.resize(x.shape().size());  // So that two spellings of one spec agree.
  const std::string tag =
      text("reshard ", x.shape(), " from ", to_string(x.spec()), " to ", to_string(spec));
  return all_to_all(concatenate(outgoing, 0), world, {.sizes = sizes, .tag = tag});
}

Tensor assemble_block(const Slice& block, const std::vector<std::pair<Piece, Tensor>>& arrived,
                      DType dtype) {
  std::vector<Shard> parts;
  for (const auto& [piece, value] : arrived) {
    if (piece.to == block) parts.push_back({value, block_within(block, piece.part)});
  }
  return parts.empty() ? zeros(block.local_shape(), dtype) : assemble(parts);
}

}  // namespace

GlobalArray reshard(const GlobalArray& x, const PartitionSpec& spec) {
  const Mesh& mesh = x.mesh();
  const int self = mesh.world().rank();
  const std::vector<Slice> wanted = blocks_of_host(x.shape(), mesh, spec, self);
  const std::vector<Source> sources = sources_of(x);
  const Tensor incoming = exchange_pieces(x, spec, sources);

  std::vector<std::pair<Piece, Tensor>> arrived;
  Range next;
  for (int host = 0; host < mesh.world().size(); ++host) {
    for (const Piece& piece : pieces_between(host, self, sources, wanted)) {
      const Shape shape = piece.part.local_shape();
      next = {next.end, next.end + numel(shape)};
      arrived.emplace_back(piece, reshape(slice(incoming, 0, next), shape));
    }
  }
  std::vector<Tensor> values;
  for (const int device : mesh.local_devices()) {
    const Slice block = device_slice(x.shape(), mesh, spec, device);
    values.push_back(assemble_block(block, arrived, x.dtype()));
  }
  return {x.shape(), mesh, spec, values};
}

}  // namespace goldshard
