#include "train/batches.hpp"

#include <memory>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "io/file.hpp"
#include "nn/vocabulary.hpp"

namespace goldshard {
namespace {

void check_length(std::int64_t length, const ModelConfig& config) {
  if (length < 2)
    refuse("rows of ", length, " token leave nothing to predict; they need at least 2");
  // Llama computes its positions, so it can run past the length that it was trained on.
  if (config.architecture == Architecture::gpt2 && length > config.max_positions) {
    refuse("rows of ", length, " tokens do not fit the model's ", config.max_positions,
           " positions");
  }
}

Batches from_token_file(const std::filesystem::path& path, const ModelConfig& config) {
  TokenBatch batch = read_tokens(path);
  check_length(batch.input_ids.size(1), config);
  (void)checked_ids(path.string() + ": token id", batch.input_ids, config.vocab_size);
  (void)checked_ids(path.string() + ": label", batch.labels, config.vocab_size, ignored_label);
  if (all(equal(shifted_labels(batch), ignored_label))) {
    refuse(path.string(), ": every label after the first position is ignored, so there is no loss");
  }
  return [batch](std::int64_t) { return batch; };
}

Batches from_text_file(const BatchOptions& options, const ModelConfig& config, std::uint64_t seed) {
  if (config.vocab_size < 256) {
    refuse("--text uses bytes as token ids, but the model has only ", config.vocab_size, " tokens");
  }
  const auto file = std::make_shared<const InputFile>(options.text);
  if (file->size() < options.seq) {
    refuse(options.text.string(), " has ", file->size(), " bytes, fewer than the ", options.seq,
           " of one row");
  }
  return [=](std::int64_t step) {
    const Tensor starts = random_integers({options.batch}, file->size() - options.seq + 1,
                                          {.seed = seed, .name = "text", .step = step});
    std::vector<std::uint8_t> bytes(options.batch * options.seq);
    std::uint8_t* row = bytes.data();
    for (const std::int64_t start : starts.to_vector<std::int64_t>()) {
      file->read(start, row, options.seq);
      row += options.seq;
    }
    const Tensor ids = cast(Tensor::from_vector({options.batch, options.seq}, bytes), DType::i64);
    return TokenBatch{ids, ids};
  };
}

// Rows after the first end early, so that a mean of the ranks' means would show. The batch is
// drawn when it is asked for, by which time its size has been checked against the memory.
Batches from_seed(const BatchOptions& options, const ModelConfig& config, std::uint64_t seed) {
  return [options, seed, vocabulary = config.vocab_size](std::int64_t) {
    const Tensor ids = random_integers({options.batch, options.seq}, vocabulary,
                                       {.seed = seed, .name = "input_ids"});
    const Tensor dropped =
        random_integers({options.batch, 1}, options.seq / 2, {.seed = seed, .name = "labels"}) + 1;
    const Tensor lengths = static_cast<double>(options.seq) -
                           select(equal(reshape(arange(options.batch), {-1, 1}), 0), 0, dropped);
    return TokenBatch{ids, select(less(arange(options.seq), lengths), ids, ignored_label)};
  };
}

}  // namespace

Batches open_batches(const BatchOptions& options, const ModelConfig& config, std::uint64_t seed) {
  if (!options.tokens.empty() && !options.text.empty()) refuse("give --tokens or --text, not both");
  if (!options.tokens.empty()) return from_token_file(options.tokens, config);
  check_length(options.seq, config);
  return options.text.empty() ? from_seed(options, config, seed)
                              : from_text_file(options, config, seed);
}

Tensor shifted_labels(const TokenBatch& batch) {
  const Tensor& labels = batch.labels;
  return concatenate(
      {slice(labels, 1, {1, labels.size(1)}), full({labels.size(0), 1}, ignored_label, DType::i64)},
      1);
}

}  // namespace goldshard
