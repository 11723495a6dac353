#include "train/batches.hpp"

#include <algorithm>
#include <cmath>
#include <memory>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "io/file.hpp"
#include "nn/vocabulary.hpp"

namespace goldshard {
namespace {

// Beyond this, an f32 angle cannot tell one position from the next.
constexpr std::int64_t max_position = 1 << 24;

void check_length(std::int64_t length, std::optional<std::int64_t> limit) {
  if (length < 2)
    refuse("rows of ", length, " token leave nothing to predict; they need at least 2");
  if (limit && length > *limit)
    refuse("rows of ", length, " tokens do not fit the model's ", *limit, " positions");
}

// Whether each position lies before the first unmasked one of its row, and after the last.
Tensor is_leading(const Tensor& mask) {
  const Tensor index = arange(mask.size(1));
  return less(
      index,
      unsqueeze(min(select(equal(mask, 1), index, static_cast<double>(mask.size(1))), 1), 1));
}

Tensor is_trailing(const Tensor& mask) {
  const Tensor index = arange(mask.size(1));
  return less(unsqueeze(max(select(equal(mask, 1), index, -1), 1), 1), index);
}

Tensor predicts(const TokenBatch& batch) {
  return not_equal(shifted_labels(batch), ignored_label);
}

// Padding may have any position, and one that the model cannot take becomes 0. But the position
// counts where padding sees some text and predicts a label.
Tensor checked_positions(const TokenBatch& batch, std::int64_t limit, const std::string& source) {
  Tensor positions = batch.position_ids.value();
  if (const auto& mask = batch.attention_mask) {
    const Tensor is_idle =
        logical_or(is_leading(*mask), logical_and(equal(*mask, 0), equal(predicts(batch), 0)));
    const Tensor is_outside =
        logical_or(less(positions, 0), greater_equal(positions, static_cast<double>(limit)));
    positions = select(logical_and(is_idle, is_outside), 0, positions);
  }
  const std::vector<std::int64_t> values = positions.to_vector<std::int64_t>();
  const auto [least, most] = std::minmax_element(values.begin(), values.end());
  if (const auto worst = *least < 0 ? least : most; *worst < 0 || *worst >= limit) {
    refuse(source, ": position_ids", coordinates(positions.shape(), worst - values.begin()), " is ",
           *worst, ", but the model has ", limit, " positions");
  }
  return positions;
}

Batches from_token_file(const std::filesystem::path& path, const ModelConfig& config) {
  const graph::Graph& model = *config.graph;
  TokenBatch batch = read_tokens(path);
  if (batch.has_token_types && config.embeds_token_types) {
    refuse(path.string(),
           ": has token_type_ids, for which transformers adds an embedding to every ",
           "token of this model, even for type 0; goldshard does not, so remove them");
  }
  const bool is_packed = batch.position_ids && !batch.attention_mask;
  check_length(batch.input_ids.size(1), is_packed ? std::nullopt : model.position_limit);
  if (batch.position_ids) {
    batch.position_ids =
        checked_positions(batch, model.position_limit.value_or(max_position), path.string());
  }
  (void)checked_ids(path.string() + ": token id", batch.input_ids, model.vocabulary());
  (void)checked_ids(path.string() + ": label", batch.labels, model.vocabulary(), ignored_label);
  if (!any(predicts(batch))) {
    refuse(path.string(), ": every label after the first position is ignored, so there is no loss");
  }
  return [batch](std::int64_t) { return batch; };
}

Batches from_text_file(const BatchOptions& options, const graph::Graph& model, std::uint64_t seed) {
  if (model.vocabulary() < 256) {
    refuse("--text uses bytes as token ids, but the model has only ", model.vocabulary(),
           " tokens");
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
Batches from_seed(const BatchOptions& options, const graph::Graph& model, std::uint64_t seed) {
  return [options, seed, vocabulary = model.vocabulary()](std::int64_t) {
    Tensor ids = random_integers({options.batch, options.seq}, vocabulary,
                                 {.seed = seed, .name = "input_ids"});
    if (options.harsh) {
      const Tensor draws = random_integers(ids.shape(), 3, {.seed = seed, .name = "repeats"});
      const std::int64_t frequent = vocabulary / 8 * 4;  // Its embedding is an ordinary one.
      ids = select(equal(draws, 0), static_cast<double>(frequent), ids);
    }
    const Tensor dropped =
        random_integers({options.batch, 1}, options.seq / 2, {.seed = seed, .name = "labels"}) + 1;
    const Tensor lengths = static_cast<double>(options.seq) -
                           select(equal(reshape(arange(options.batch), {-1, 1}), 0), 0, dropped);
    return TokenBatch{ids, select(less(arange(options.seq), lengths), ids, ignored_label)};
  };
}

// A document begins wherever a position is not the one before plus 1.
Tensor documents_of(const Tensor& positions) {
  const std::vector<std::int64_t> values = positions.to_vector<std::int64_t>();
  std::vector<std::int64_t> documents(values.size());
  for (std::size_t i = 1; i < values.size(); ++i)
    documents[i] = documents[i - 1] + (values[i] == values[i - 1] + 1 ? 0 : 1);
  return Tensor::from_vector(positions.shape(), documents);
}

}  // namespace

Batches open_batches(const BatchOptions& options, const ModelConfig& config, std::uint64_t seed) {
  if (!options.tokens.empty() && !options.text.empty()) refuse("give --tokens or --text, not both");
  const graph::Graph& model = *config.graph;
  if (!options.tokens.empty()) return from_token_file(options.tokens, config);
  check_length(options.seq, model.position_limit);
  return options.text.empty() ? from_seed(options, model, seed)
                              : from_text_file(options, model, seed);
}

Tensor shifted_labels(const TokenBatch& batch) {
  const Tensor& labels = batch.labels;
  return concatenate(
      {slice(labels, 1, {1, labels.size(1)}), full({labels.size(0), 1}, ignored_label, DType::i64)},
      1);
}

ModelInput model_input(const TokenBatch& batch, Trailing trailing) {
  const auto& [ids, labels, mask, given, has_token_types] = batch;
  const Tensor index = broadcast_to(arange(ids.size(1)), ids.shape());
  ModelInput input{ids, given.value_or(index), ids.size(1) - 1};
  input.is_real = broadcast_to(not_equal(mask.value_or(ones({})), 0), ids.shape());
  if (given) input.last_position = std::llround(max(reshape(*given, {-1}), 0).item());
  if (mask) {
    const Tensor after = is_trailing(*mask);
    const bool as_text = trailing == Trailing::as_text && !any(logical_and(after, predicts(batch)));
    const Tensor is_text = logical_and(after, full({}, as_text ? 1 : 0, DType::boolean));
    input.positions = select(is_text, index, input.positions);
    if (const Tensor keys = logical_or(equal(*mask, 1), is_text); !all(keys)) input.keys = keys;
  } else if (given) {
    input.documents = documents_of(*given);
  }
  return input;
}

ModelInput ModelInput::rows(Range range) const {
  const auto of = [=](const std::optional<Tensor>& x) {
    return x ? std::optional(slice(*x, 0, range)) : std::nullopt;
  };
  return {slice(ids, 0, range), slice(positions, 0, range), last_position, of(keys), of(documents),
          of(is_real)};
}

std::optional<Tensor> ModelInput::key_mask() const {
  return keys && !documents ? std::optional(unsqueeze(unsqueeze(*keys, 1), 1)) : std::nullopt;
}

}  // namespace goldshard
