#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/nn/quantize.hpp>

#include "train/digest.hpp"
#include "train/job.hpp"

namespace goldshard {

struct GenerateOptions {
  std::vector<std::int64_t> prompt = {};
  std::int64_t new_tokens = 32;
  DType dtype = DType::f32;
  /// Of every linear layer in the blocks.
  std::optional<Quantization> quantization = {};
  /// Without a KV cache each step runs over all the tokens so far, and gives the same bits.
  bool use_cache = true;
  RunOptions run = {};
  /// Called on rank 0 with the number of tokens so far.
  std::function<void(std::int64_t)> on_progress = {};
};

struct Generation {
  std::vector<std::int64_t> tokens;
  /// Of each step's logits [vocabulary], named logits.0, logits.1, ...
  Digest digest;
};

/// Throws InputError if the prompt or the new tokens do not fit the model.
void validate(const GenerateOptions& options, const ModelConfig& config);

/// Greedy decoding. Returns nothing in a process that does not hold rank 0.
[[nodiscard]] std::optional<Generation> generate(const ModelSource& model, const Layout& layout,
                                                 const GenerateOptions& options);

}  // namespace goldshard
