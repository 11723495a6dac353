#include "cli/explain_report.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "cli/terminal.hpp"
#include "core/text.hpp"

namespace goldshard::cli {
namespace {

// A row that is about a tensor. Its layer's number is kept apart, so that layers can be compared.
struct Line {
  std::string name;
  Row cells;
  friend bool operator==(const Line&, const Line&) = default;
};

// The lines of a run of layers that are alike, or lines that belong to no layer.
struct Block {
  std::string prefix;  // "model.layers."
  int first = -1;
  int last = -1;
  std::vector<Line> lines = {};
};

// "model.layers.3.mlp" is "mlp" of layer 3.
Block block_of(const Line& line) {
  const std::string& name = line.name;
  const std::size_t digit = std::string_view(name).find_first_of("0123456789");
  if (digit == std::string::npos || digit == 0 || name[digit - 1] != '.') return {.lines = {line}};
  int layer = 0;
  const char* dot = std::from_chars(&name[digit], name.data() + name.size(), layer).ptr;
  return {name.substr(0, digit), layer, layer, {{dot + 1, line.cells}}};
}

std::vector<Block> fold_layers(const std::vector<Line>& lines) {
  std::vector<Block> layers;
  for (const Line& line : lines) {
    Block block = block_of(line);
    if (layers.empty() || layers.back().first != block.first) {
      layers.push_back(std::move(block));
    } else {
      layers.back().lines.push_back(block.lines[0]);
    }
  }
  std::vector<Block> folded;
  for (const Block& layer : layers) {
    if (!folded.empty() && folded.back().lines == layer.lines) {
      folded.back().last = layer.last;
    } else {
      folded.push_back(layer);
    }
  }
  return folded;
}

void append_folded(std::vector<Row>& rows, const std::vector<Line>& lines,
                   const std::string& indent = "") {
  for (const Block& block : fold_layers(lines)) {
    const bool in_layer = block.first >= 0;
    if (in_layer) {
      rows.push_back({text(indent, block.prefix, block.first,
                           block.first == block.last ? "" : text(" to ", block.last, ", each"))});
    }
    for (const Line& line : block.lines) {
      Row& row = rows.emplace_back(line.cells);
      row.insert(row.begin(), indent + (in_layer ? "  " : "") + line.name);
    }
  }
}

std::string span(Range range) {
  return range.size() == 0 ? "none" : text(range.begin, ":", range.end);
}

std::string spans(const std::vector<Range>& ranges) {
  std::string out;
  for (const Range range : ranges) out += (out.empty() ? "" : "+") + span(range);
  return out.empty() ? "none" : out;
}

std::string experts_of(const ExplainedRank& rank) {
  for (const HeldWeight& weight : rank.weights) {
    if (weight.slice.global_shape().size() == 3) return spans(weight.slice.ranges(0));
  }
  return "none";
}

std::string ranks_table(const Explanation& ranks, const Layout& layout) {
  std::vector<Row> rows(ranks.size() + 1);
  const auto column = [&](const char* heading, const auto& cell, bool is_shown = true) {
    if (!is_shown) return;
    rows[0].emplace_back(heading);
    for (std::size_t i = 0; i < ranks.size(); ++i) rows[i + 1].push_back(text(cell(ranks[i])));
  };
  using Rank = const ExplainedRank&;
  column("rank", [&](Rank r) { return &r - ranks.data(); });
  column("tp", [](Rank r) { return r.tp_index; });
  column(
      "cp", [](Rank r) { return r.cp_index; }, layout.cp > 1);
  column("dp", [](Rank r) { return r.dp_index; });
  column("pp", [](Rank r) { return r.pp_index; });
  column("samples", [](Rank r) { return span(r.samples); });
  column(
      "positions", [](Rank r) { return spans(r.positions); }, layout.cp > 1);
  column("experts", experts_of, layout.ep > 1);
  column("weights", [](Rank r) { return in_bytes(r.parameter_bytes); });
  column("optimizer", [](Rank r) { return in_bytes(r.optimizer_bytes); });
  column("GFLOP", [](Rank r) { return fixed(static_cast<double>(r.matmul_flops) / 1e9, 3); });
  column("sent", [](Rank r) { return in_bytes(r.traffic.sent_bytes); });
  return table(rows, std::string(rows[0].size(), 'r'));
}

std::string memory_section(const Explanation& ranks) {
  std::vector<Row> rows{{"rank", "peak", "weights and moments", "activations", "gradients"}};
  for (const ExplainedRank& rank : ranks) {
    const auto [state, activations, gradients] = rank.peak;
    rows.push_back({text(rows.size() - 1), in_bytes(state + activations + gradients),
                    in_bytes(state), in_bytes(activations), in_bytes(gradients)});
  }
  return "\nWhat each rank held when its memory peaked:\n\n" + table(rows, "rrrrr");
}

// "F0" or "B3", and "C0" for a forward pass that only counts.
std::string brief_name(const ExplainedPhase& pass) {
  return text(pass.only_counts ? "C" : pass.phase == Phase::forward ? "F" : "B", pass.micro_batch);
}

std::string bubble_section(const Slots& slots) {
  constexpr std::size_t most = 24;
  std::vector<Row> rows;
  for (const auto& passes : slots) {
    Row& row = rows.emplace_back(Row{text("stage ", rows.size())});
    for (std::size_t i = 0; i < std::min(passes.size(), most); ++i)
      row.push_back(passes[i] == nullptr ? "." : brief_name(*passes[i]));
    if (passes.size() > most) row.emplace_back("...");
  }
  return text("\nIf all passes took equally long, the stages would wait for ",
              fixed(100 * bubble(slots), 0), "% of the time (the bubble):\n\n",
              table(rows, std::string(rows[0].size(), 'l')));
}

// Weight number `index`, as the `tp` ranks from `first` on hold it.
Line weight_line(const ExplainedRank* first, int tp, std::size_t index) {
  const HeldWeight& weight = first->weights[index];
  const Shape& shape = weight.slice.global_shape();
  // The first axis of the experts is in the table of ranks.
  const bool is_of_experts = weight.name.find(".experts.") != std::string::npos;
  for (int axis = is_of_experts ? 1 : 0; axis < std::ssize(shape); ++axis) {
    Row cells{text(shape), text(axis)};
    for (int i = 0; i < tp; ++i) cells.push_back(spans(first[i].weights[index].slice.ranges(axis)));
    if (std::count(cells.begin() + 2, cells.end(), span({0, shape[axis]})) < tp)
      return {weight.name, cells};
  }
  Row cells(2 + tp, weight.slice.is_whole() ? "all" : "its experts");
  cells[0] = text(shape);
  cells[1] = "";
  return {weight.name, cells};
}

std::string weights_table(const ExplainedRank* first, int tp) {
  if (first->weights.empty()) return "  no weights\n";
  std::vector<Row> rows{{"weight", "shape", "axis"}};
  for (int i = 0; i < tp; ++i) rows[0].push_back(text("tp ", i));
  std::vector<Line> lines;
  for (std::size_t i = 0; i < first->weights.size(); ++i)
    lines.push_back(weight_line(first, tp, i));
  append_folded(rows, lines);
  return table(rows, "llr" + std::string(tp, 'l'));
}

Line call_line(const std::string& subject, const CommEvent& event) {
  return {subject,
          {event.name, event.group, text(event.dtype, event.shape), with_commas(event.sent_bytes)}};
}

std::vector<Line> pass_lines(const ExplainedPhase& phase) {
  std::vector<Line> lines;
  for (const auto& [event, subject] : phase.calls) lines.push_back(call_line(subject, event));
  return lines;
}

// An update has a call for each weight. Those that differ only in the weight make one line.
std::vector<Line> update_lines(const ExplainedPhase& phase) {
  struct Tally {
    std::string kind;
    ExplainedCall first;
    int count = 0;
    std::int64_t bytes = 0;
  };
  std::vector<Tally> tallies;
  for (const ExplainedCall& call : phase.calls) {
    const std::string kind = call.subject.ends_with(".grad")      ? "gradient"
                             : call.subject.ends_with(".updated") ? "updated weight"
                                                                  : call.subject;
    auto tally = std::find_if(tallies.begin(), tallies.end(), [&](const Tally& t) {
      return t.kind == kind && t.first.event.name == call.event.name &&
             t.first.event.group == call.event.group;
    });
    if (tally == tallies.end()) tally = tallies.insert(tally, {kind, call});
    ++tally->count;
    tally->bytes += call.event.sent_bytes;
  }
  std::vector<Line> lines;
  for (const auto& [kind, first, count, bytes] : tallies) {
    const CommEvent& event = first.event;
    lines.push_back(count == 1 ? call_line(first.subject, event)
                               : Line{text(count, " ", kind, "s"),
                                      {event.name, event.group, "one each", with_commas(bytes)}});
  }
  return lines;
}

// Micro-batches whose passes make the same calls are listed once.
void append_passes(std::vector<Row>& rows, const ExplainedRank& rank, Phase kind, bool numbered,
                   bool only_counts = false) {
  struct Alike {
    std::vector<Line> lines;
    int first;
    int last;
  };
  std::vector<Alike> runs;
  for (const ExplainedPhase& phase : rank.phases) {
    if (phase.phase != kind || phase.only_counts != only_counts || phase.calls.empty()) continue;
    const std::vector<Line> lines = kind == Phase::update ? update_lines(phase) : pass_lines(phase);
    if (runs.empty() || runs.back().lines != lines) runs.push_back({lines, phase.micro_batch, 0});
    runs.back().last = phase.micro_batch;
  }
  for (const auto& [lines, first, last] : runs) {
    const std::string which =
        first == last ? text(" ", first) : text(" ", first, " to ", last, ", each");
    rows.push_back({(only_counts ? "counting for the balancing loss" : to_string(kind)) +
                    (numbered ? which : "")});
    append_folded(rows, lines, "  ");
  }
}

// "F0 F1 B1 B0 update".
std::string schedule(const ExplainedRank& rank) {
  constexpr std::size_t most = 17;
  const std::size_t count = rank.phases.size();
  std::string out;
  for (std::size_t i = 0; i + 1 < count; ++i) {
    const ExplainedPhase& phase = rank.phases[i];
    if (i < most / 2 || count - i <= most / 2 + 1) out += brief_name(phase) + " ";
    if (i == most / 2 && count > most) out += "... ";
  }
  return out + "update";
}

std::string calls_section(const ExplainedRank& rank, int number, const Layout& layout) {
  const bool numbered = layout.micro_batches > 1;
  std::vector<Row> rows{{"for", "call", "group", "passed", "bytes sent"}};
  append_passes(rows, rank, Phase::forward, numbered, true);
  append_passes(rows, rank, Phase::forward, numbered);
  append_passes(rows, rank, Phase::backward, numbered);
  append_passes(rows, rank, Phase::update, false);
  if (rows.size() == 1) return text("Rank ", number, " does not communicate.\n");
  rows.push_back({"total", "", "", "", with_commas(rank.traffic.sent_bytes)});
  return text("The calls of rank ", number,
              numbered ? text(", which runs its micro-batches as ", schedule(rank)) : "", ":\n\n",
              table(rows, "llllr"));
}

}  // namespace

std::string report(const Explanation& ranks, const Layout& layout) {
  std::string out = "\n" + ranks_table(ranks, layout) + memory_section(ranks);
  if (layout.pp > 1) out += bubble_section(pipeline_slots(ranks, layout));
  for (int stage = 0; stage < layout.pp; ++stage) {
    const int first = layout.peer(0, Axis::pipeline, stage);
    out += text("\nWho holds what", layout.pp > 1 ? text(" in stage ", stage) : "",
                layout.zero == 3 && layout.replicas() > 1 ? ", once it is gathered" : "", ":\n\n",
                weights_table(&ranks[first], layout.tp), "\n",
                calls_section(ranks[first], first, layout));
  }
  if (layout.replicas() > 1) {
    constexpr std::array by_stage{
        "hold the same weights, and each updates all of them",
        "hold the same weights, and each updates its share of their rows",
        "hold the same weights, and each keeps the gradient of its share of their rows",
        "each keep their share of the weights' rows, and gather the rest for one block at a time"};
    out += text("\nThe ", layout.cp > 1 ? "dp and cp" : "dp", " ranks ", by_stage.at(layout.zero),
                ".\n");
  }
  if (layout.ep > 1)
    out += "For an expert's weights, those are only the ranks that have that expert.\n";
  if (ranks[0].skipped) {
    out += "\nA gradient overflowed, so this step updated no weight. Try a smaller --loss-scale.\n";
  }
  return out;
}

}  // namespace goldshard::cli
