#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <map>

#include "cli/explain_report.hpp"
#include "cli/html.hpp"
#include "cli/terminal.hpp"
#include "judge/statistics/mismatch.hpp"

namespace goldshard::cli {
namespace {

// Okabe and Ito's colours, which colour-blind readers can tell apart, lightened for dark labels.
constexpr std::array colours{"#7cc5ee", "#f0b840", "#4dbb9d", "#dba1c1",
                             "#f0e442", "#e68f4d", "#6f9fd8", "#b8b8b8"};
constexpr const char* empty = "#eaeef2";
constexpr double page_width = 940;
constexpr double letter = 7;  // The width of one, about.

struct Box {
  double x;
  double y;
  double width;
  double height;
};

// Panels that flow from left to right, and wrap.
class Picture {
 public:
  // Returns the room below the titles.
  Box panel(double across, double height, const std::vector<std::string>& titles = {}) {
    double room = across;
    for (const std::string& title : titles)
      room = std::max(room, letter * static_cast<double>(title.size()));
    if (left_ + room > page_width && left_ > margin) left_ = margin, top_ = bottom_ + margin;
    double y = top_;
    for (const std::string& title : titles) label(left_, (y += 17) - 6, "start", title);
    const Box box{left_, y, across, height};
    right_ = std::max(right_, left_ += room + 2 * margin);
    bottom_ = std::max(bottom_, y + height + margin);
    return box;
  }

  void label(double x, double y, const char* anchor, const std::string& words) {
    shapes_ += caption(x, y, anchor, words) + "\n";
  }

  // The words stand in it if they fit, and otherwise show under the pointer.
  void fill(const Box& box, const char* colour, const std::string& words = "") {
    const bool fits =
        box.height >= 12 && box.width >= letter * static_cast<double>(words.size()) + 1;
    shapes_ +=
        text("<rect", at("x", box.x, "y", box.y),
             at("width", std::max(box.width, 0.1), "height", std::max(box.height, 0.1)), " fill=\"",
             colour, std::min(box.width, box.height) > 3 ? "\" stroke=\"#fff\">" : "\">",
             fits || words.empty() ? "" : text("<title>", words, "</title>"), "</rect>\n");
    if (fits && !words.empty())
      label(box.x + box.width / 2, box.y + box.height / 2 + 4, "middle", words);
  }

  void legend(const std::vector<std::string>& names) {
    left_ = margin, top_ = bottom_;
    for (std::size_t i = 0; i < names.size(); ++i) {
      const Box box = panel(20 + letter * static_cast<double>(names[i].size()), 14);
      fill({box.x, box.y, 14, 14}, colours.at(i));
      label(box.x + 20, box.y + 11, "start", names[i]);
    }
  }

  [[nodiscard]] std::string section(const char* id, const char* heading,
                                    const std::string& words) const {
    return text("<h2>", heading, "</h2>\n<p>", words, "</p>\n<svg id=\"", id,
                R"(" xmlns="http://www.w3.org/2000/svg")", at("width", right_, "height", bottom_),
                " viewBox=\"0 0 ", fixed(right_, 1), " ", fixed(bottom_, 1),
                R"(" font-family="sans-serif" font-size="12" fill="#1f2933">)",
                "\n<rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n", shapes_, "</svg>\n");
  }

 private:
  static constexpr double margin = 10;
  double left_ = margin;
  double top_ = margin;
  double right_ = 0;
  double bottom_ = 0;
  std::string shapes_;
};

const char* colour_of(int rank) {
  return colours.at(rank % colours.size());
}

// Two axes of a tensor, with the part of each rank in the stage that starts at `first`.
void draw_shards(Picture& picture, const Box& box, const Layout& layout, int first, int down,
                 int across, const std::function<std::optional<Slice>(int rank)>& part_of) {
  std::map<std::array<double, 4>, std::vector<int>> holders;
  const int all = layout.ranks() / layout.pp;
  for (int rank = first; rank < first + all; ++rank) {
    const std::optional<Slice> part = part_of(rank);
    if (!part) continue;
    const auto share = [&](std::int64_t size, int axis) {
      return static_cast<double>(size) / static_cast<double>(part->global_shape()[axis]);
    };
    for (const Range rows : part->ranges(down)) {
      for (const Range columns : part->ranges(across)) {
        if (rows.size() == 0 || columns.size() == 0) continue;
        holders[{share(columns.begin, across), share(rows.begin, down),
                 share(columns.size(), across), share(rows.size(), down)}]
            .push_back(rank);
      }
    }
  }
  if (holders.size() > 64) return picture.fill(box, empty, text(holders.size(), " parts"));
  picture.fill(box, empty);
  for (const auto& [part, ranks] : holders) {
    picture.fill({box.x + part[0] * box.width, box.y + part[1] * box.height, part[2] * box.width,
                  part[3] * box.height},
                 colour_of(ranks[0]),
                 std::ssize(ranks) == all && all > 1 ? "all" : listed(ranks, {}, 4));
  }
}

std::string ranks_section(const Explanation& step) {
  const Layout& layout = step.layout;
  const int rows = std::min(layout.replicas(), 8);
  const int columns = std::min(layout.tp, 16);
  const double indent =
      8 + letter * static_cast<double>(replica_name(layout, (rows - 1) * layout.tp).size());
  Picture picture;
  for (int stage = 0; stage < layout.pp; ++stage) {
    const int first = layout.peer(0, Axis::pipeline, stage);
    const Range layers = layout.share(first, Axis::pipeline, step.model.layers());
    const Box box = picture.panel(indent + 42 * columns, 18 + 24 * rows,
                                  {text(layout.pp > 1 ? text("stage ", stage, ": ") : "", "layers ",
                                        layers.begin, ":", layers.end)});
    for (int i = 0; i < rows * columns; ++i) {
      const int row = i / columns;
      const int rank = first + row * layout.tp + i % columns;
      const Box cell{box.x + indent + 42 * (i % columns), box.y + 18 + 24 * row, 42, 24};
      picture.fill(cell, colour_of(rank), text(rank));
      if (row == 0) picture.label(cell.x + 21, cell.y - 5, "middle", text("tp ", i));
      if (i % columns == 0) picture.label(box.x, cell.y + 16, "start", replica_name(layout, rank));
    }
  }
  return picture.section(
      "ranks", "The ranks",
      text("A row of ranks shards one copy of a stage's weights, and each row gets other tokens.",
           rows * columns < layout.tp * layout.replicas()
               ? text(" Only ", rows * columns, " of each stage's ", layout.tp * layout.replicas(),
                      " ranks are drawn.")
               : ""));
}

std::string tokens_section(const Explanation& step) {
  Picture picture;
  const Box box =
      picture.panel(640, std::clamp(24 * static_cast<double>(step.batch[0]), 40.0, 192.0),
                    {text("The batch: ", step.batch[0], " samples down, ", step.batch[1],
                          " positions across. Numbers are ranks.")});
  draw_shards(picture, box, step.layout, 0, 0, 1, [&](int rank) {
    return Slice(step.batch)
        .with(0, step.ranks[rank].samples)
        .with(1, step.layout.positions(rank, step.batch[1]));
  });
  return picture.section("tokens", "The tokens",
                         "The activations that each rank of the first stage holds between blocks.");
}

// The matrices of a section as [Out, In], or of experts their number and their width.
Picture draw_weights(const Explanation& step, const graph::Section& section, bool of_optimizer) {
  const graph::Graph& model = step.model;
  const Layout& layout = step.layout;
  int first = 0;
  while (std::to_address(sections_of(model, layout, first).end()) <= &section)
    first += layout.ranks() / layout.pp;
  Picture picture;
  for (graph::ValueId id = section.begin; id < section.end; ++id) {
    const graph::Call& call = model.calls[id];
    for (const std::string& name : call.weights) {
      const graph::Weight& weight = model.weight(name);
      if (weight.shape.size() != (weight.is_of_experts ? 3 : 2)) continue;
      const bool is_table = call.is<graph::TokenEmbedding>() || call.is<graph::PositionEmbedding>();
      const int down = call.is<graph::Column>() ? weight.axis
                       : call.is<graph::Row>()  ? 1 - weight.axis
                                                : 0;
      const int across = weight.is_of_experts ? weight.axis : 1 - down;
      const auto side = [&](int axis) {
        const auto hidden = static_cast<double>(model.token_table().shape[1]);
        if (weight.is_of_experts && axis == 0) return 128.0;
        return std::clamp(64 * static_cast<double>(weight.shape[axis]) / hidden, 24.0, 256.0);
      };
      const std::size_t start =
          name.starts_with(model.block_prefix) ? name.find('.', model.block_prefix.size()) + 1 : 0;
      const Box box = picture.panel(
          side(across), side(down),
          {name.substr(start, name.rfind(".weight") - start),
           text(weight.is_of_experts ? "experts "
                : is_table           ? "rows "
                                     : "Out ",
                weight.shape[down], weight.is_of_experts || is_table ? ", width " : ", In ",
                weight.shape[across])});
      draw_shards(picture, box, layout, first, down, across, [&](int rank) {
        const HeldWeight held = held_weight(weight, layout, rank);
        return of_optimizer || layout.zero == 3 ? held.updated : held.slice;
      });
    }
  }
  return picture;
}

std::string weights_sections(const Explanation& step) {
  const graph::Section& block = step.model.sections.end()[-2];  // The first may lack experts.
  std::string out =
      draw_weights(step, step.model.sections[0], false)
          .section(
              "embedding", "The embedding",
              "Each shard is marked with the ranks that keep it. If it is small, point at it.") +
      draw_weights(step, block, false)
          .section(
              "weights", "A block's weights",
              "The matrices of the last block. The first size runs down, and the second across.");
  if (step.layout.replicas() == 1 || step.layout.zero == 0 || step.layout.zero == 3) return out;
  return out +
         draw_weights(step, block, true)
             .section(
                 "optimizer", "The optimizer's shards",
                 "Under ZeRO, a rank updates only these parts, and keeps moments only for them.");
}

std::string memory_bars(const Explanation& step) {
  const auto total = [&](int rank) {
    const auto [state, activations, gradients] = step.ranks[rank].peak;
    return state + activations + gradients;
  };
  const std::vector<int> ranks = step.listed_ranks();
  std::int64_t most = 1;
  for (const int rank : ranks) most = std::max(most, total(rank));
  Picture picture;
  Box bar = picture.panel(780, 26 * static_cast<double>(ranks.size()));
  for (const int rank : ranks) {
    picture.label(bar.x, bar.y + 16, "start", text("rank ", rank));
    double x = bar.x + 76;
    for (std::size_t use = 0; const std::int64_t bytes : step.ranks[rank].peak) {
      const double length = 620 * static_cast<double>(bytes) / static_cast<double>(most);
      picture.fill({x, bar.y, length, 24}, colours.at(use++), in_bytes(bytes));
      x += length;
    }
    picture.label(x + 6, bar.y + 16, "start", in_bytes(total(rank)));
    bar.y += 26;
  }
  picture.legend({"weights and moments", "activations", "gradients"});
  return picture.section("memory", "Memory", memory_heading(step) + ".");
}

std::string pipeline_section(const Explanation& step) {
  if (step.layout.pp == 1) return "";
  if (step.layout.pp * step.layout.micro_batches > 1 << 14)
    return "<h2>The pipeline</h2>\n<p>It has too many passes to draw.</p>\n";
  const PassTime usual = [](int, const ExplainedPhase& pass) {
    return pass.phase == Phase::forward ? 1 : 2;
  };
  const Timetable passes =
      step.forecast ? step.forecast->passes : timetable(step.ranks, step.layout, usual);
  Picture picture;
  Box row = picture.panel(step.layout.micro_batches > 4 ? 900 : 740, 34 * step.layout.pp);
  const double scale = (row.width - 64) / passes.end;
  for (int stage = 0; stage < step.layout.pp; ++stage, row.y += 34) {
    picture.label(row.x, row.y + 19, "start", text("stage ", stage));
    picture.fill({row.x + 64, row.y, row.width - 64, 30}, empty);
    for (const auto& [pass, start, end] : passes.stages[stage]) {
      picture.fill({row.x + 64 + scale * start, row.y, scale * (end - start), 30},
                   colours.at(static_cast<std::size_t>(pass->phase)), brief_name(*pass));
    }
  }
  picture.legend({"forward", "backward"});
  return picture.section("pipeline", "The pipeline",
                         text("Time runs to the right, ",
                              step.forecast ? text("for ", brief(passes.end), " seconds")
                                            : "as if backward took twice as long as forward",
                              ". Grey is the bubble, in which a stage waits: ",
                              fixed(100 * passes.bubble(), 0), "% of the time."));
}

}  // namespace

std::string html_report(const Explanation& step) {
  return text(page_head("explain"),
              "svg { max-width: 100%; height: auto } pre { overflow-x: auto; font-size: 12px "
              "}\n</style>\n<h1>",
              escaped(step.title), "</h1>\n", ranks_section(step), tokens_section(step),
              weights_sections(step), memory_bars(step), pipeline_section(step),
              "<h2>The figures</h2>\n<pre>", escaped(report(step)), "</pre>\n</html>\n");
}

}  // namespace goldshard::cli
