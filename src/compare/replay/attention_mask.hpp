#pragma once

#include <algorithm>

#include "compare/replay/step.hpp"

namespace goldshard::replay {

/// A part of attention's scores [B, heads, T, T].
struct Block {
  Range queries;
  /// Those that causality and the window leave to them.
  Range keys;

  /// Under a wrong mask a block has all keys, so this tells them by their number.
  [[nodiscard]] Range keys_if(std::int64_t count) const {
    return count == keys.size() ? keys : Range{0, count};
  }
};

/// Short rows are one block. Small blocks stay in cache, but each adds to the gradients of all its
/// keys.
[[nodiscard]] inline std::int64_t block_rows(std::int64_t length, std::int64_t head_dim) {
  return length <= 256 ? length : std::clamp<std::int64_t>(2 * head_dim, 32, 128);
}

/// Which keys a query sees.
struct Mask {
  const Setting& setting;
  std::optional<std::int64_t> window;
  /// How far past its own key a query sees.
  std::int64_t ahead = 0;
  bool obeys_batch = true;
  Range lost = {};
  /// [T]: where each query is taken to be, and a number that it shares with the only keys that it
  /// sees.
  std::optional<Tensor> places = {};
  std::optional<Tensor> owners = {};

  [[nodiscard]] std::vector<Block> blocks(std::int64_t head_dim) const;
  [[nodiscard]] Tensor softmax(const Tensor& scores, const Block& block) const;
  /// Of a node that computes that softmax.
  [[nodiscard]] std::vector<Mistake> mistakes(const Block& block) const;
  [[nodiscard]] std::int64_t length() const {
    return setting.locate ? setting.batch.ids.size(1) : 0;
  }
  [[nodiscard]] Tensor visible(Range queries, Range keys) const;
};

}  // namespace goldshard::replay
