#include <goldshard/testing/conformance.hpp>

#include "cli/command.hpp"
#include "cli/json_output.hpp"
#include "cli/launcher.hpp"
#include "core/text.hpp"

namespace goldshard::cli {
namespace {

constexpr const char* one_rank = "one rank exchanges nothing with another; use 2 or more";

// A row of "vendor" counts the elements that were tried and those that differ from the exact value.
// The inputs are normal values, so the most ulps come from sums that nearly cancel.
Json to_json(const ConformanceReport& report, Status status) {
  Json object{{"verdict", to_string(status)},
              {"passed", status == Status::pass},
              {"checks", Json::array()},
              {"vendor", Json::array()}};
  if (status == Status::inconclusive) object["reason"] = one_rank;
  for (const auto& [name, problem] : report.checks) {
    object["checks"].push_back({{"name", name}, {"passed", problem.empty()}, {"problem", problem}});
  }
  for (const VendorDeviation& row : report.vendor) {
    object["vendor"].push_back({{"collective", row.collective},
                                {"op", to_string(row.op)},
                                {"dtype", to_string(row.dtype)},
                                {"elements", row.elements},
                                {"differing", row.differing},
                                {"max_ulps", row.max_ulps}});
  }
  return object;
}

class ConformCommand final : public Command {
 public:
  [[nodiscard]] About about() const override {
    return {"conform", "Test a communication backend, and measure the error of its own reductions",
            "  mpirun -n 4 goldshard conform --backend mpi\n"
            "  goldshard conform --backend nccl --ranks 8\n"
            "  goldshard conform --backend ./libgoldshard_mine.so"};
  }

  void declare(Flags& flags) override {
    flags.word(
        "--backend", "NAME", backend_,
        "The backend to test: threads, shared-memory, mpi, nccl, mpi+nccl or a plug-in's path");
    flags.number("--ranks", ranks_, {1, 1 << 20}, "Number of ranks").default_text =
        "the launcher's processes, or 2";
    flags.toggle("--json", json_, "Print one JSON object instead of text");
  }

  Exit run(const Flags& /*flags*/) override {
    const ConformanceReport report =
        check_backend(ranks_, {.backend = backend_, .timeout = std::chrono::minutes(2)});
    const Status status = report.status();
    if (!report.is_main) {
      // A backend that fails may have hidden this from rank 0.
      if (!report) std::cerr << text("Rank ", launched_rank(), " saw:\n", to_string(report));
    } else if (json_) {
      print_json(to_json(report, status));
    } else {
      const std::string verdict = status == Status::pass   ? "PASSED"
                                  : status == Status::fail ? "FAILED"
                                                           : text("INCONCLUSIVE: ", one_rank, ".");
      std::cout << text("Backend ", backend_, " on ", ranks_, ranks_ == 1 ? " rank" : " ranks",
                        ":\n\n", to_string(report), "\n", verdict, "\n");
    }
    return status == Status::pass ? Exit::success : Exit::disagreement;
  }

 private:
  std::string backend_ = "threads";
  int ranks_ = launched_processes(2);
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> conform_command() {
  return std::make_unique<ConformCommand>();
}

}  // namespace goldshard::cli
