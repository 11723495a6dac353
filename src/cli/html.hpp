#pragma once

#include <string>
#include <string_view>

#include "core/table.hpp"
#include "core/text.hpp"

// What the web pages of compare and explain share.
namespace goldshard::cli {

/// Up to the end of the common style, which the page goes on with.
[[nodiscard]] inline std::string page_head(std::string_view command) {
  return text(R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>goldshard )",
              command, R"(</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: #fff; max-width: 960px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em; margin-bottom: 0 } h2 { font-size: 1.1em; margin: 1.8em 0 .3em }
)");
}

[[nodiscard]] inline std::string escaped(std::string_view raw) {
  std::string out;
  for (const char c : raw) {
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    out += is_markup ? text("&#", static_cast<int>(c), ";") : std::string(1, c);
  }
  return out;
}

[[nodiscard]] inline std::string at(const char* x_name, double x, const char* y_name, double y) {
  return text(" ", x_name, "=\"", fixed(x, 1), "\" ", y_name, "=\"", fixed(y, 1), "\"");
}

[[nodiscard]] inline std::string caption(double x, double y, const char* anchor,
                                         const std::string& words) {
  return text("<text", at("x", x, "y", y), " text-anchor=\"", anchor, "\">", escaped(words),
              "</text>");
}

}  // namespace goldshard::cli
