#include "cli/explain_report.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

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

std::string experts_of(const Explanation& step, int rank) {
  for (const auto& [name, user] :
       users_of(step.model, sections_of(step.model, step.layout, rank))) {
    const graph::Weight& weight = step.model.weight(name);
    if (weight.is_of_experts) return spans(weight.held(step.layout, rank).ranges(0));
  }
  return "none";
}

std::string ranks_table(const Explanation& step) {
  const Layout& layout = step.layout;
  const std::vector<ExplainedRank>& ranks = step.ranks;
  const std::vector<int> listed = step.listed_ranks();
  std::vector<Row> rows(listed.size() + 1);
  const auto column = [&](const char* heading, const auto& cell, bool is_shown = true) {
    if (!is_shown) return;
    rows[0].emplace_back(heading);
    for (std::size_t i = 0; i < listed.size(); ++i)
      rows[i + 1].push_back(text(cell(ranks[listed[i]])));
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
  column(
      "experts", [&](Rank r) { return experts_of(step, static_cast<int>(&r - ranks.data())); },
      layout.ep > 1);
  column("weights", [](Rank r) { return in_bytes(r.parameter_bytes); });
  column("optimizer", [](Rank r) { return in_bytes(r.optimizer_bytes); });
  const bool is_large = static_cast<double>(ranks[0].matmul_flops) >= 1e12;
  column(is_large ? "TFLOP" : "GFLOP", [&](Rank r) {
    return fixed(static_cast<double>(r.matmul_flops) / (is_large ? 1e12 : 1e9), is_large ? 1 : 3);
  });
  column("sent", [](Rank r) { return in_bytes(r.traffic.sent_bytes); });
  return text(listed.size() < ranks.size()
                  ? text("\nThe first rank of each stage, of ", ranks.size(), " in all:\n")
                  : "",
              "\n", table(rows, std::string(rows[0].size(), 'r')));
}

std::string memory_section(const Explanation& step) {
  std::vector<Row> rows{{"rank", "peak", "weights and moments", "activations", "gradients"}};
  for (const int rank : step.listed_ranks()) {
    const auto [state, activations, gradients] = step.ranks[rank].peak;
    rows.push_back({text(rank), in_bytes(state + activations + gradients), in_bytes(state),
                    in_bytes(activations), in_bytes(gradients)});
  }
  return text("\n", memory_heading(step), ":\n\n", table(rows, "rrrrr"));
}

std::string bubble_section(const Timetable& passes) {
  constexpr double most = 24;
  std::vector<Row> rows;
  for (const auto& slots : passes.stages) {
    Row& row = rows.emplace_back(static_cast<std::size_t>(std::min(passes.end, most)) + 1, ".");
    row[0] = text("stage ", rows.size() - 1);
    for (const auto& [pass, start, end] : slots) {
      if (end <= most) row[static_cast<std::size_t>(end)] = brief_name(*pass);
    }
    if (passes.end > most) row.emplace_back("...");
  }
  return text("\nIf all passes took equally long, the stages would wait for ",
              fixed(100 * passes.bubble(), 0), "% of the time (the bubble):\n\n",
              table(rows, std::string(rows[0].size(), 'l')));
}

// Of a group that starts at `first`: all ranks, or else the first few and the last.
std::vector<int> some_of(const Ring& ring, int first, int most) {
  std::vector<int> ranks;
  for (int i = 0; i < ring.size; ++i) {
    if (i + 1 < most || i + 1 == ring.size) ranks.push_back(ring.peer(first, i));
  }
  return ranks;
}

// The axis on which those tensor ranks cut a weight, and their indices.
Row tensor_cells(const graph::Weight& weight, const Layout& layout, const std::vector<int>& ranks) {
  const bool is_cut = weight.features.is_split && layout.tp > 1;
  Row cells{is_cut ? text(weight.axis) : ""};
  for (const int rank : ranks) {
    const Slice part = weight.held(layout, rank);
    cells.push_back(is_cut            ? spans(part.ranges(weight.axis))
                    : part.is_whole() ? "all"
                                      : "its experts");
  }
  return cells;
}

// For the stage of rank `first`.
std::string weights_table(const graph::Graph& model, const Layout& layout, int first) {
  const auto users = users_of(model, sections_of(model, layout, first));
  if (users.empty()) return "  no weights\n";
  const bool has_owners = layout.zero > 0 && layout.replicas() > 1;
  const bool shows_tensor = layout.tp > 1 || !has_owners;
  const std::vector<int> tensor =
      some_of({"", 1, shows_tensor ? layout.tp : 0}, first, layout.tp > 6 ? 4 : 6);
  const auto owners = some_of({"", layout.tp, has_owners ? layout.replicas() : 0}, first, 4);
  std::vector<Row> rows{{"weight", "shape"}};
  if (shows_tensor) rows[0].emplace_back("axis");
  for (const int rank : tensor) rows[0].push_back(text("tp ", rank - first));
  for (const int rank : owners) rows[0].push_back(replica_name(layout, rank));
  std::vector<Line> lines;
  for (const graph::Weight& weight : model.weights) {
    if (!users.contains(weight.name)) continue;
    Row cells = shows_tensor ? tensor_cells(weight, layout, tensor) : Row{};
    cells.insert(cells.begin(), text(weight.shape));
    for (const int rank : owners) {
      const std::optional<Slice> own = held_weight(weight, layout, rank).updated;
      cells.push_back(weight.is_buffer ? "all" : own ? spans(own->ranges(0)) : "none");
    }
    lines.push_back({weight.name, cells});
  }
  append_folded(rows, lines);
  return table(rows,
               (shows_tensor ? "llr" : "ll") + std::string(tensor.size() + owners.size(), 'l'));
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

std::string sends_section(const ExplainedRank& rank, int number) {
  if (rank.sends.empty()) return text("Rank ", number, " does not communicate.\n");
  constexpr std::array remarks{"", "if routing is even", "if sent for each micro-batch"};
  std::vector<Row> rows{{"phase", "call", "group", "calls", "bytes sent"}};
  for (const auto& [phase, call, ring, basis, calls, bytes] : rank.sends) {
    if (calls == 0 && bytes == 0) continue;
    rows.push_back({to_string(phase), text(call), text(ring.name), with_commas(calls),
                    with_commas(bytes), remarks.at(static_cast<std::size_t>(basis))});
  }
  rows.push_back({"total", "", "", "", with_commas(rank.traffic.sent_bytes)});
  return text("What rank ", number, " sends:\n\n", table(rows, "lllrrl"));
}

std::string assumptions(const std::vector<ExplainedRank>& ranks) {
  const auto assumes = [&](Basis basis) {
    return std::any_of(ranks.begin(), ranks.end(), [&](const ExplainedRank& rank) {
      return std::count_if(rank.sends.begin(), rank.sends.end(),
                           [&](const Sends& sends) { return sends.basis == basis; }) > 0;
    });
  };
  std::string out;
  if (assumes(Basis::even_routing))
    out += "\nThe experts' flops and bytes are estimates: they assume that routing is even.\n";
  if (assumes(Basis::each_micro_batch))
    out +=
        "\nThe gradients' bytes are an estimate: they assume one reduce-scatter for each "
        "micro-batch.\nA run sends a gradient's terms whenever they have grown large.\n";
  return out;
}

std::string time_section(const Forecast& time, const Shape& batch) {
  const auto named = [](const std::string& part) {
    return part == "compute"   ? "matrix products"
           : part == "waiting" ? "waiting for other ranks"
                               : part + " traffic";
  };
  const int decimals = std::clamp(2 - static_cast<int>(std::floor(std::log10(time.serial))), 2, 12);
  std::vector<Row> rows{{"", "seconds"}};
  for (const auto& [part, seconds] : time.seconds)
    rows.push_back({named(part), fixed(seconds, decimals)});
  rows.push_back({"a step without overlap", fixed(time.serial, decimals)});
  rows.push_back({"with weights and gradients overlapped", fixed(time.overlapped, decimals)});
  return text("\nThe busiest rank's time, if only matrix products and bytes take any:\n\n",
              table(rows, "lr"), "\nThe step is bound by ", named(time.bound),
              ". With overlap, it trains on ",
              with_commas(std::llround(static_cast<double>(numel(batch)) / time.overlapped)),
              " tokens a second.\n");
}

}  // namespace

std::vector<int> Explanation::listed_ranks() const {
  const int stride = is_counted && ranks.size() > 16 ? layout.ranks() / layout.pp : 1;
  return some_of({"", stride, layout.ranks() / stride}, 0, layout.ranks());
}

std::string memory_heading(const Explanation& step) {
  return step.is_counted
             ? "The estimated peak memory of a framework with fused kernels and f32 gradients"
             : "What each rank held when its memory peaked";
}

std::string replica_name(const Layout& layout, int rank) {
  const std::string data = text("dp ", layout.index(rank, Axis::data));
  const std::string context = text("cp ", layout.index(rank, Axis::context));
  return layout.cp == 1 ? data : layout.dp == 1 ? context : text(data, " ", context);
}

std::string brief_name(const ExplainedPhase& pass) {
  return text(pass.only_counts ? "C" : pass.phase == Phase::forward ? "F" : "B", pass.micro_batch);
}

std::string report(const Explanation& step) {
  const Layout& layout = step.layout;
  const std::vector<ExplainedRank>& ranks = step.ranks;
  std::string out = text(step.title, "\n", ranks_table(step), memory_section(step));
  if (layout.pp > 1) out += bubble_section(timetable(ranks, layout));
  const Ring stages{"", layout.ranks() / layout.pp, layout.pp};
  for (const int first : some_of(stages, 0, step.is_counted && layout.pp > 4 ? 2 : layout.pp)) {
    out += text("\nWho holds what", layout.pp > 1 ? text(" in stage ", stages.index(first)) : "",
                ":\n\n", weights_table(step.model, layout, first), "\n",
                step.is_counted ? sends_section(ranks[first], first)
                                : calls_section(ranks[first], first, layout));
  }
  if (layout.replicas() > 1) {
    constexpr std::array by_stage{
        "hold the same weights, and each updates all of them",
        "hold the same weights, and each updates the rows in its column",
        "hold the same weights, and each keeps the gradient of the rows in its column",
        "each keep the rows in their column, and gather the rest for one block at a time"};
    out += text("\nThe ",
                layout.cp == 1   ? "dp"
                : layout.dp == 1 ? "cp"
                                 : "dp and cp",
                " ranks ", by_stage.at(layout.zero),
                layout.zero > 0 && layout.tp > 1 ? ".\nThose columns are for tp 0.\n" : ".\n");
  }
  if (layout.ep > 1)
    out += "For an expert's weights, those are only the ranks that have that expert.\n";
  if (ranks[0].skipped) {
    out += "\nA gradient overflowed, so this step updated no weight. Try a smaller --loss-scale.\n";
  }
  return out + assumptions(ranks) + (step.forecast ? time_section(*step.forecast, step.batch) : "");
}

}  // namespace goldshard::cli
