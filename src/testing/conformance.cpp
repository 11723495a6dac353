#include <algorithm>
#include <ostream>

#include <goldshard/testing/conformance.hpp>

#include "core/text.hpp"
#include "testing/conformance_checks.hpp"

namespace goldshard {
namespace {

std::string padded(std::string cell, std::size_t width) {
  cell.resize(std::max(width, cell.size() + 1), ' ');
  return cell;
}

}  // namespace

Status ConformanceReport::status() const {
  const auto has_failed = [](const ConformanceCheck& check) { return !check.problem.empty(); };
  return status_of(std::any_of(checks.begin(), checks.end(), has_failed),
                   checks.empty() || ranks < 2);
}

ConformanceReport check_backend(int ranks, const RunOptions& options) {
  using namespace conformance;
  ConformanceReport report;
  report.ranks = ranks;
  report.is_main = run_ranks(ranks, std::mem_fn(&Group::is_main), options).front();

  const auto check = [&](const char* name, const std::function<void()>& run) {
    report.checks.push_back({name, {}});
    try {
      run();
    } catch (const std::exception& error) {
      report.checks.back().problem = error.what();
    }
  };
  const auto on_ranks = [&](const char* name, void (*program)(const Group&)) {
    check(name, [&] { run_ranks(ranks, program, options); });
  };
  on_ranks("messages of every size arrive intact", bytes_arrive);
  on_ranks("messages keep their order", messages_keep_their_order);
  on_ranks("collectives move the right elements", tensors_move);
  on_ranks("reductions are exact", reductions_are_exact);
  on_ranks("split sums have the dense bits", split_sums_are_dense);
  on_ranks("subgroups work side by side", subgroups_work);
  check("the vendor's reductions, if any, are right on whole numbers", [&] {
    const auto program = [](const Group& world) {
      vendor_reductions_are_right(world);
      return measure_vendor(world);
    };
    report.vendor = run_ranks(ranks, program, options).front();
  });
  if (ranks == 1) return report;

  on_ranks("mismatched calls are named", mismatches_are_named);
  check("an exception reaches every rank", [&] { exceptions_reach_everyone(ranks, options); });
  check("a rank that finishes early is named", [&] { early_finish_is_reported(ranks, options); });
  check("a cycle of waits ends in an error", [&] { cycles_are_reported(ranks, options); });
  check("a stuck rank is timed out", [&] { stuck_ranks_time_out(ranks, options); });
  return report;
}

std::string to_string(const ConformanceReport& report) {
  std::string out;
  for (const auto& [name, problem] : report.checks) {
    out += problem.empty() ? text("ok      ", name, '\n')
                           : text("FAILED  ", name, ": ", problem, '\n');
  }
  if (report.vendor.empty()) return out;
  out += "\nThe vendor's own reductions of normal values, against the exact result:\n\n";
  out += "collective      op   dtype  elements  differing  max ulps\n";
  for (const VendorDeviation& row : report.vendor) {
    out += text(padded(row.collective, 16), padded(to_string(row.op), 5),
                padded(to_string(row.dtype), 7), padded(text(row.elements), 10),
                padded(text(row.differing), 11), row.max_ulps, '\n');
  }
  return out;
}

std::ostream& operator<<(std::ostream& out, const ConformanceReport& report) {
  out << to_string(report);
  if (report.status() == Status::inconclusive)
    out << "No message passed between ranks; check the backend on 2 or more.\n";
  return out;
}

}  // namespace goldshard
