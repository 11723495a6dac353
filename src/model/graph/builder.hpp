#pragma once

#include <functional>
#include <string>
#include <vector>

#include "model/graph/graph.hpp"

// The words in which an architecture is written. Each adds calls to a graph, and those that take a
// scope declare their weights and trace their input and output under its name.
//
// Calls run in the order in which they are added. C++ leaves the order of a function's arguments
// open, so at most one argument of each may add any.
namespace goldshard::graph {

struct Value {
  Graph* graph;
  ValueId id;
};

/// A module's name: `root / "model" / "norm"`.
struct Scope {
  Graph* graph;
  std::string name = {};

  [[nodiscard]] Scope operator/(const std::string& child) const {
    return {graph, name.empty() ? child : name + "." + child};
  }
};

/// `body` adds the embedding, `blocks` and the rest, and returns the logits.
[[nodiscard]] Graph build_graph(const std::function<Value(const Scope& root)>& body);

using Block = std::function<Value(const Scope&, Value x, std::int64_t layer)>;
/// So many blocks, under `list` / 0, `list` / 1 and so on.
[[nodiscard]] Value blocks(const Scope& list, Value x, std::int64_t count, const Block& block);

[[nodiscard]] Value token_embedding(const Scope& scope, const Shape& table,
                                    const TokenEmbedding& op = {}, const Scale& scale = {1});
[[nodiscard]] Value position_embedding(const Scope& scope, const Shape& table);
/// lm_head, which may be tied to the token embedding.
[[nodiscard]] Value output_layer(Value x, bool is_tied);

[[nodiscard]] Value norm(const Scope& scope, Value x, const Norm& op);
/// Over each head, with one gain for all. The module sees x in that `form`.
[[nodiscard]] Value head_norm(const Scope& scope, Value x, const Norm& op, Form form);

struct LinearForm {
  bool bias = false;
  WeightLayout layout = WeightLayout::out_in;
};
/// Several `outputs` make a fused projection.
[[nodiscard]] Value column(const Scope& scope, Value x, const std::vector<Pieces>& outputs,
                           LinearForm form = {});
/// Back to the embedding's width.
[[nodiscard]] Value row(const Scope& scope, Value x, LinearForm form = {});
/// To outputs of these `widths`, which are not split.
[[nodiscard]] Value replicated(const Scope& scope, Value x, const std::vector<std::int64_t>& widths,
                               bool has_bias, const Replicated& op = {});

/// The outputs of a fused projection.
[[nodiscard]] std::vector<Value> parts(Value fused);
/// The same if each of its pieces holds one piece of each output, of these `widths`.
[[nodiscard]] std::vector<Value> interleaved_parts(Value fused,
                                                   const std::vector<std::int64_t>& widths);

enum class Sinks { none, per_head };
/// `qkv` are the queries, keys and values, and any shared part of the keys. The scope is that of
/// the sinks, and of the probabilities' dropout.
[[nodiscard]] Value attention(const Scope& scope, const std::vector<Value>& qkv,
                              const Attention& op, Sinks sinks = Sinks::none);
/// Of {x}, or of {gate, up}.
[[nodiscard]] Value activate(const Activation& activation, const std::vector<Value>& inputs);

/// A router of that name, and `count` experts of that `width`.
[[nodiscard]] Value mixture(const Scope& scope, Value x, std::int64_t count, std::int64_t width,
                            const Experts& op, const char* router = "gate");
[[nodiscard]] Value operator+(Value a, Value b);
[[nodiscard]] Value scaled(Value x, const Scale& op);
[[nodiscard]] Value softcap(Value x, std::optional<double> cap);
[[nodiscard]] Value dropout(const Scope& scope, Value x);

}  // namespace goldshard::graph
