#include "nn/vocabulary.hpp"
#include "autodiff/record.hpp"

#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "tensor/set_up.hpp"

namespace goldshard {
namespace {

Tensor checked(std::string_view what, const Tensor& ids, std::int64_t total,
               std::optional<std::int64_t> allowed, const char* whole, const char* parts) {
  if (!is_integer(ids.dtype())) refuse(what, "s must be integers, not ", describe(ids));
  const auto values = ids.to_vector<std::int64_t>();
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    if (Range{0, total}.contains(values[i]) || values[i] == allowed) continue;
    refuse(what, " ", values[i], " at position ", coordinates(ids.shape(), i),
           " is out of range: the ", whole, " has ", total, " ", parts);
  }
  return cast(ids, DType::i64);
}

}  // namespace

Tensor checked_ids(std::string_view what, const Tensor& ids, std::int64_t total,
                   std::optional<std::int64_t> allowed) {
  return checked(what, ids, total, allowed, "vocabulary", "tokens");
}

Tensor checked_experts(std::string_view what, const Tensor& ids, std::int64_t total) {
  return checked(what, ids, total, {}, "layer", "experts");
}

Variable look_up(const Variable& table, const Tensor& ids, const VocabularyShard& shard,
                 std::optional<std::int64_t> padding_id) {
  if (table.value().ndim() != 2)
    refuse("embedding: the table must be [V, C], not ", describe(table.value()));
  const std::int64_t width = table.shape()[1];
  auto rows = checked_ids("token id", ids, shard.total).to_vector<std::int64_t>();
  std::vector<Tensor> found{zeros({0, width}, table.dtype())};
  const Tensor nothing = full({1, width}, -0.0, table.dtype());
  for (std::int64_t& row : rows) {
    const bool held = shard.held.contains(row);
    const std::int64_t local = row - shard.held.begin;
    found.push_back(held ? slice(table.value(), 0, {local, local + 1}) : nothing);
    row = held && row != padding_id ? local : -1;  // From here on, where its gradient goes.
  }

  Shape shape = ids.shape();
  shape.push_back(width);
  return indexed(
      {.picks = fingerprint(ids)},
      record(OpKind::lookup, "embedding", reshape(concatenate(found, 0), shape), {table},
             [rows, width, size = shard.held.size()](const Tensor& dy) {
               return Gradients{
                   Sum(reshape(dy, {std::ssize(rows), width})).scatter_add(0, rows, size)};
             }));
}

}  // namespace goldshard
