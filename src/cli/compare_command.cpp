#include <iostream>

#include <goldshard/core/threads.hpp>

#include "cli/command.hpp"
#include "cli/compare_report.hpp"
#include "cli/memory_option.hpp"
#include "cli/terminal.hpp"
#include "core/text.hpp"
#include "io/file.hpp"

namespace goldshard::cli {
namespace {

class CompareCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"compare",
            "Compare a dump of your training step with golden values, and find the first bug",
            "  goldshard compare golden dump\n"
            "  goldshard compare golden dump --html report.html --require-all"};
  }

  void declare(Flags& flags) override {
    flags.path("GOLDEN", "DIR", golden_, "A folder that `goldshard golden` wrote").required = true;
    flags
        .path("DUMP", "DIR", dump_,
              "A folder with your tensors, in files named rank<N>.safetensors")
        .required = true;
    flags.toggle("--exact", options_.exact, "Require bitwise equality with the golden values");
    flags.number("--tolerance-scale", options_.tolerance_scale, {0, 1e30},
                 "Multiply every tolerance by X");
    declare_allowed(flags, options_.allowed);
    flags.toggle("--partial", options_.partial,
                 "Accept a dump that lacks ranks or parameters on purpose");
    flags.toggle("--require-all", options_.require_all, "Fail if a tensor or a rank is missing");
    flags.path("--html", "FILE", html_, "Also write the report as a web page");
    flags.number("--threads", threads_, {1, 1024}, "Number of threads. Results do not depend on it")
        .default_text = "all cores";
    memory_.declare(flags);
    flags.toggle("--json", json_, "Print one JSON object instead of text");
  }

  [[nodiscard]] Paths paths() const override {
    return {{{"GOLDEN", golden_}, {"DUMP", dump_}},
            {{"--html", html_, "<title>goldshard compare"}}};
  }

  Exit run(const Flags& flags) override {
    if (options_.exact && flags.given("--tolerance-scale"))
      refuse("--exact has no tolerance, so --tolerance-scale does not apply");
    if (options_.exact && !options_.allowed.empty())
      refuse("--exact has no tolerance, so --allow does not apply");
    if (options_.partial && options_.require_all)
      refuse("--partial and --require-all contradict each other");
    const ScopedOpThreads threads(threads_);
    std::optional<OutputFile> page;
    if (flags.given("--html")) page.emplace(html_);  // A bad path is refused before the work.
    const Comparison result = judge();
    if (page) {
      const std::string html = html_report(result);
      page->write(0, html.data(), std::ssize(html));
      page->commit();
    }
    if (json_) {
      print_json(result);
    } else {
      std::cout << report(result);
    }
    return result.status() == Status::pass ? Exit::success : Exit::disagreement;
  }

 private:
  [[nodiscard]] Comparison judge() const {
    StatusLine status;
    CompareOptions options = options_;
    options.on_progress = [&](std::size_t done, std::size_t all) {
      status.count(static_cast<std::int64_t>(done), static_cast<std::int64_t>(all),
                   "tensors compared");
    };
    options.on_estimate = [&](double bytes) {
      memory_.require(bytes, "this comparison", "use a smaller batch or model");
    };
    return compare(golden_, dump_, options);
  }

  std::filesystem::path golden_;
  std::filesystem::path dump_;
  std::filesystem::path html_;
  CompareOptions options_;
  int threads_ = op_threads();
  MemoryOption memory_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> compare_command() {
  return std::make_unique<CompareCommand>();
}

}  // namespace goldshard::cli
