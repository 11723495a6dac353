#include <algorithm>
#include <array>
#include <cmath>

#include "cli/compare_report.hpp"
#include "cli/html.hpp"
#include "core/table.hpp"
#include "core/text.hpp"
#include "judge/statistics/resolution.hpp"

namespace goldshard::cli {
namespace {

constexpr std::string_view page_style = R"(
p { margin: .3em 0 } .quiet { color: #616e7c } .pass { color: #1a7f4b } .fail { color: #c0271d }
.inconclusive { color: #946200 }
.finding { border-left: 4px solid #c0271d; background: #fdf3f2; padding: .5em 1em; margin: 1em 0 }
.finding p:first-child { font-weight: 600 }
svg { width: 100%; font-size: 12px } svg text { fill: #616e7c }
.grid { stroke: #e4e7eb } .limit { stroke: #c0271d; stroke-dasharray: 5 4 }
.edge { stroke: #1f2933; stroke-width: 2; stroke-dasharray: 6 3 }
circle { fill: #2f6fb0; stroke: #2f6fb0 } circle.fail { fill: #c0271d; stroke: #c0271d }
circle.weak { fill: #fff } .key { display: inline-block; width: 1em; height: 1em;
  margin: 0 .3em 0 1em; vertical-align: -.15em; border: 1px solid #cbd2d9 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
td, th { padding: .1em .6em; text-align: right; border-bottom: 1px solid #e4e7eb }
td:first-child, th:first-child { text-align: left } details { margin: 1.5em 0 }
.words { text-align: left } dt { font-weight: 600; margin-top: .5em } dd { margin-left: 1.5em }
svg text.owner { fill: #1f2933; stroke: #fff; stroke-width: 3; paint-order: stroke; font-weight: 600 }
</style>
)";

constexpr std::string_view glossary = R"(<h2>What the words mean</h2><dl>
<dt>rank, shard<dd>A rank is one of the processes that share the work. Its shard is its part of a tensor.
<dt>tp, sp, dp, pp, cp, ep<dd>Tensor, sequence, data, pipeline, context and expert parallelism, each with its number of ranks.
<dt>dump, golden folder<dd>The dump has the tensors that your code wrote. The golden folder has goldshard's own for the same step.
<dt>error<dd>How far a dumped tensor is from its true value. That value is computed from the nearest dumped tensors before it, so a fault shows where it arises.
<dt>tolerance<dd>The largest error that rounding could explain. Several tests are made, of single elements, of rows and of the whole. The page shows the one that came closest to failing.
<dt>ratio<dd>The error divided by the tolerance. Above 1, the tensor fails.
<dt>resolution<dd>The smallest relative error in the whole tensor that would have failed. The smaller it is, the more a pass shows.
<dt>coverage<dd>The share of the golden folder's tensors that the dump has.
<dt>cause<dd>The name, in brackets, of the fault that accounts for the values. The sentences below it say what it means. A tensor that <i>follows from</i> another fails only because that one does.
<dt>weaker verdict<dd>Layers before the tensor were not dumped, so its tolerance has to cover their rounding too.
<dt>inconclusive<dd>No fault was found, but a wrong result could have gone unseen.
</dl>
)";

constexpr double left = 60;
constexpr double width = 890;

std::string paragraphs(const std::vector<std::string>& lines) {
  std::string out;
  for (const std::string& line : lines) out += text("<p>", escaped(line), "</p>\n");
  return out;
}

std::string line(const char* style, double x1, double y1, double x2, double y2) {
  return text("<line class=\"", style, "\"", at("x1", x1, "y1", y1), at("x2", x2, "y2", y2), "/>");
}

std::string phase_of(const std::string& name) {
  if (name == "grad_norm") return "update";
  if (name.ends_with(".grad")) return "backward";
  const std::optional<std::string> parameter = graph::parameter_of(name);
  if (parameter && parameter != name) return "update";
  return parameter || name == "input_ids" || name == "labels" ? "inputs" : "forward";
}

// Error over tolerance on a logarithmic scale, along execution order.
std::string chart(const std::vector<Judgement>& tensors) {
  constexpr int decades = 3;
  const auto y_of = [](double ratio) {
    return 140 - 40 * std::clamp<double>(std::log10(ratio), -decades, decades);
  };
  std::string out = R"(<svg viewBox="0 0 960 290" role="img" aria-label="Error over tolerance">)";
  for (int decade = -decades; decade <= decades; ++decade) {
    const double ratio = std::pow(10, decade);
    const char* bound = decade == decades ? "≥ " : decade == -decades ? "≤ " : "";
    out += line(decade == 0 ? "limit" : "grid", left, y_of(ratio), left + width, y_of(ratio));
    out += caption(left - 8, y_of(ratio) + 4, "end", bound + brief(ratio, 4));
  }
  const double pitch = width / static_cast<double>(tensors.size());
  double x = left;
  std::string phase;
  for (const auto& [name, rank, found, weak] : tensors) {
    if (phase != phase_of(name)) {
      phase = phase_of(name);
      out += line("grid", x, 20, x, 284) + caption(x + 4, 281, "start", phase);
    }
    out += text("\n<circle class=\"", found.fails() ? "fail" : "", weak ? " weak" : "", "\"",
                at("cx", x + pitch / 2, "cy", y_of(found.ratio)), " r=\"", found.fails() ? 4 : 2,
                "\"><title>", escaped(name), ": ", brief(found.ratio), "</title></circle>");
    x += pitch;
  }
  return out + "</svg>\n";
}

struct Shade {
  double up_to;
  const char* colour;
  const char* meaning;
};
constexpr std::array<Shade, 6> shades{{{-1, "#cbd2d9", "not dumped"},
                                       {0.3, "#f0f5fa", "below 0.3"},
                                       {1, "#b3cde6", "up to 1"},
                                       {3, "#f9c784", "up to 3"},
                                       {30, "#e8713c", "up to 30"},
                                       {HUGE_VAL, "#a31515", "more"}}};

const Shade& shade_of(double ratio) {
  return *std::find_if(shades.begin(), shades.end() - 1,
                       [=](const Shade& shade) { return ratio <= shade.up_to; });
}

// One rectangle for each run of cells of one shade.
std::string cells(const HeatMap& map, double height) {
  std::string out = text("<svg", at("x", left, "y", 0), at("width", width, "height", height),
                         " viewBox=\"0 0 ", map.columns, " ", map.rows,
                         R"(" preserveAspectRatio="none" shape-rendering="crispEdges">)");
  for (std::int64_t row = 0; row < map.rows; ++row) {
    const auto shade_at = [&](std::int64_t i) {
      return &shade_of(map.ratios[row * map.columns + i]);
    };
    for (std::int64_t begin = 0, end = 0; begin < map.columns; begin = end) {
      while (end < map.columns && shade_at(end) == shade_at(begin)) ++end;
      out += text("<rect x=\"", begin, "\" y=\"", row, "\" width=\"", end - begin,
                  R"(" height="1" fill=")", shade_at(begin)->colour, "\"/>");
    }
    out += "\n";
  }
  return out + "</svg>";
}

// Lines at the edges of the shards, and the ranks of each that has room for them.
std::string shards(const HeatMap& map, double height) {
  const auto x_of = [&](std::size_t i) {
    return left + width * static_cast<double>(map.column_edges[i]) /
                      static_cast<double>(map.column_edges.back());
  };
  const auto y_of = [&](std::size_t i) {
    return height * static_cast<double>(map.row_edges[i]) /
           static_cast<double>(map.row_edges.back());
  };
  const std::size_t across = map.column_edges.size() - 1;
  const std::size_t down = map.row_edges.size() - 1;
  std::string out;
  for (std::size_t i = 0; i <= across; ++i) {
    if (i % across != 0) out += line("edge", x_of(i), 0, x_of(i), height);
    out += caption(x_of(i), height + 16, i == across ? "end" : "middle", text(map.column_edges[i]));
  }
  for (std::size_t i = 0; i <= down; ++i) {
    if (i % down != 0) out += line("edge", left, y_of(i), left + width, y_of(i));
    out += caption(left - 8, y_of(i) + 4, "end", text(map.row_edges[i]));
  }
  for (std::size_t box = 0; box < map.holders.size(); ++box) {
    const std::vector<int>& ranks = map.holders[box];
    const std::size_t i = box % across;
    const std::size_t j = box / across;
    if (ranks.empty() || y_of(j + 1) - y_of(j) < 11 || x_of(i + 1) - x_of(i) < 45) continue;
    out += text(R"(<text class="owner" text-anchor="middle")",
                at("x", (x_of(i) + x_of(i + 1)) / 2, "y", (y_of(j) + y_of(j + 1)) / 2 + 4), ">",
                ranks.size() == 1 ? "rank " : "ranks ", listed(ranks, {}, 4), "</text>");
  }
  return out;
}

std::string picture(const HeatMap& map) {
  const double height = std::clamp(12.0 * static_cast<double>(map.rows), 40.0, 384.0);
  std::string out = text("<p class=\"quiet\">Its shape is ", map.tensor_shape,
                         ". The last axis runs across, and the others run down. Each shard is "
                         "marked with the ranks that hold it.<br>The worst ratio of error to "
                         "tolerance on any rank:<br>");
  for (const Shade& shade : shades)
    out +=
        text(R"(<span class="key" style="background:)", shade.colour, "\"></span>", shade.meaning);
  return text(out, "</p>\n<svg viewBox=\"0 -8 960 ", fixed(height + 30, 0), "\">",
              cells(map, height), shards(map, height), "</svg>\n");
}

// Under --exact, only the first of the tensors that are right to within rounding has an entry.
std::string reason_for(const std::string& name, const Comparison& result) {
  for (const FailedTensor& failure : result.failures) {
    if (failure.judgement.name == name)
      return failure.follows.empty() ? failure.cause : "follows from " + failure.follows;
  }
  return cause::rounding;
}

std::string tensor_table(const Comparison& result, bool of_failures) {
  std::string out = text("<table>\n<tr><th>tensor<th>rank<th>error<th>tolerance<th>ratio",
                         of_failures ? "<th class=\"words\">cause\n" : "<th>resolution\n");
  for (const auto& [name, rank, found, weak] : result.tensors) {
    if (found.fails() != of_failures) continue;
    out += text("<tr><td>", escaped(name), "<td>", rank, "<td>", brief(found.error), "<td>",
                brief(found.tolerance), "<td>", brief(found.ratio),
                of_failures ? "<td class=\"words\">" + escaped(reason_for(name, result))
                            : "<td>" + as_share(found.resolution),
                "\n");
  }
  return out + "</table>\n";
}

}  // namespace

std::string html_report(const Comparison& result) {
  const CompareSummary summary = summarize(result);
  std::string out = text(page_head("compare"), page_style, "<h1 class=\"",
                         to_string(result.status()), "\">", escaped(summary.verdict),
                         "</h1>\n<div class=\"quiet\">", paragraphs({summary.run}), "</div>\n");
  for (const auto& [failure, lines] : summary.findings) {
    const std::optional<HeatMap>& map = failure->map;
    out += text("<div class=\"finding\">", paragraphs(lines),
                map && !map->tensor_shape.empty() ? picture(*map) : "", "</div>\n");
  }
  const auto fails = [](const Judgement& each) { return each.mismatch.fails(); };
  if (std::any_of(result.tensors.begin(), result.tensors.end(), fails))
    out += "<h2>The tensors that fail, in execution order</h2>\n" + tensor_table(result, true);
  if (!summary.caveats.empty()) out += "<h2>Notes</h2>\n" + paragraphs(summary.caveats);
  return text(
      out,
      "<h2>The ratio of error to tolerance, in execution order</h2>\n<p class=\"quiet\">Each "
      "dot is a tensor, and fails above the dashed line. Hollow dots have the weaker "
      "verdict.</p>\n",
      chart(result.tensors), "<details><summary>The other tensors</summary>",
      tensor_table(result, false), "</details>\n", glossary, "</html>\n");
}

}  // namespace goldshard::cli
