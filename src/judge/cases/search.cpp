// Runs a kernel on one hard case after another, and shrinks the first failure.
//
// The judge's tests are set so that a correct tensor rarely fails, but a search makes thousands of
// them. So a failure that is near its tolerance counts only if it recurs on other values of the
// same kind. A fault does; chance does not.

#include "judge/cases/search.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <set>

#include "core/table.hpp"
#include "core/text.hpp"

namespace goldshard::cases {
namespace {

constexpr int redraws = 4;
constexpr int recurrences = 2;
// Fewer cases than this are hardly a search.
constexpr std::int64_t least_cases = 8;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

std::set<std::string> known_causes(const Verdict& verdict) {
  std::set<std::string> causes;
  for (const TensorVerdict& each : verdict.tensors) causes.insert(each.cause);
  causes.erase("");
  causes.erase("unknown");
  return causes;
}

class Search {
 public:
  Search(Space space, const Trial& trial, std::optional<double> seconds)
      : space_(std::move(space)), trial_(trial), seconds_(seconds.value_or(HUGE_VAL)) {
    if (seconds) space_.cost = [this](const Case& own) { return share_of_time(own); };
  }

  SuiteVerdict run() {
    const bool is_timed = std::isfinite(seconds_) && !space_.only && !space_.count;
    const std::int64_t length = is_timed ? INT64_MAX : suite_length(space_);
    std::vector<std::size_t> reached(space_.knobs.size());
    for (std::int64_t number = 0; number < length && (number == 0 || now() < deadline_); ++number) {
      const Case own = space_.draw(number);
      const std::optional<Verdict> verdict = settled(own);
      if (verdict && verdict->status == Status::fail) return failure(number, own, *verdict);
      // The first may have compiled the kernel.
      if (number == 0) deadline_ = is_timed ? now() + seconds_ : HUGE_VAL;
      if (!verdict || verdict->status != Status::pass) {
        ++(verdict ? found_.uncounted : found_.declined);
        if (verdict)
          last_gap_ = text("The last that was not counted is ", space_.line(own), ":\n",
                           verdict->report, "\n");
        continue;
      }
      ++found_.passed;
      for (const TensorVerdict& each : verdict->tensors) judged_.insert(each.name);
      for (std::size_t i = 0; i < reached.size(); ++i)
        reached[i] = std::max(reached[i], own.picks[i]);
    }
    return ending(reached, is_timed ? least_cases : 1);
  }

 private:
  // The verdict, with a failure that does not recur made inconclusive.
  std::optional<Verdict> settled(Case own) {
    const double start = now();
    std::optional<Verdict> verdict = trial_(own);
    last_time_ = times_.empty() ? 0 : now() - start;
    if (verdict && verdict->status == Status::pass) times_.emplace_back(own, now() - start);
    if (!verdict || verdict->status != Status::fail || worst_ratio(*verdict) >= gross_ratio)
      return verdict;
    for (int i = 0, failures = 0; i < redraws; ++i) {
      ++own.seed;
      const std::optional<Verdict> other = trial_(own);
      if (other && other->status == Status::fail && ++failures == recurrences) return verdict;
    }
    verdict->status = Status::inconclusive;
    return verdict;
  }

  // Time is taken to grow with each size, and beyond eight times a known case with its square.
  [[nodiscard]] double share_of_time(const Case& own) const {
    if (times_.empty()) {  // Then the product of the sizes stands for the work.
      double product = 1;
      for (std::size_t i = 0; i < own.picks.size(); ++i) {
        if (own.picks[i] > 0 && !space_.knobs[i].sizes.empty())
          product *= space_.knobs[i].sizes[own.picks[i]];
      }
      return product / 0x1p22;
    }
    double least = HUGE_VAL;
    for (const auto& [known, seconds] : times_) {
      double growth = 1;
      for (std::size_t i = 0; i < own.picks.size(); ++i) {
        const std::vector<std::int64_t>& sizes = space_.knobs[i].sizes;
        if (!sizes.empty() && own.picks[i] > known.picks[i])
          growth *= (sizes[own.picks[i]] + 1.0) / (sizes[known.picks[i]] + 1.0);
      }
      // What a small case takes is mostly overhead, which no halving saves.
      least = std::min(least, seconds * (growth * std::max(1.0, growth / 8) - 1));
    }
    const double allowance = std::max(std::min(seconds_ / 3, deadline_ - now()), 1e-3);
    return least / allowance;
  }

  // Takes `smaller` if it fails too. A case can be too small for its cause to be told.
  bool shrinks_to(const Case& smaller, Case& own, Verdict& verdict) {
    if (now() + last_time_ > deadline_) return false;
    const std::optional<Verdict> other = settled(smaller);
    if (!other || other->status != Status::fail) return false;
    const std::set<std::string> causes = known_causes(verdict);
    const std::set<std::string> kept = known_causes(*other);
    if (!causes.empty() && std::none_of(kept.begin(), kept.end(), [&](const std::string& cause) {
          return causes.contains(cause);
        }))
      return false;
    own = smaller;
    verdict = *other;
    return true;
  }

  // Each pass moves every knob towards its first value, in strides that halve from pass to pass.
  // So the sizes that do not matter are small before the one that does is searched.
  void shrink(Case& own, Verdict& verdict) {
    for (int halvings = 0, moves = 0; halvings < 24; ++halvings) {
      for (std::size_t i = 0; i < own.picks.size(); ++i) {
        const bool is_size = space_.knobs[i].kind == Knob::Kind::size;
        while (const std::size_t stride = is_size || halvings == 0 ? own.picks[i] >> halvings : 0) {
          Case smaller = own;
          smaller.picks[i] -= stride;
          if (moves > 200 || !shrinks_to(smaller, own, verdict)) break;
          ++moves;
        }
      }
    }
  }

  SuiteVerdict failure(std::int64_t number, Case own, Verdict verdict) {
    deadline_ = std::max(start_ + seconds_, now() + seconds_ / 5);
    if (!space_.only) shrink(own, verdict);
    static_cast<Verdict&>(found_) = verdict;
    found_.failing_case = space_.line(own);
    const std::string opening =
        space_.only ? "This case fails"
                    : text("Case ", number + 1, " failed, and was shrunk to this one");
    found_.report = text(opening, ":\n  ", found_.failing_case, "\n", verdict.report);
    return found_;
  }

  SuiteVerdict ending(const std::vector<std::size_t>& reached, std::int64_t least) {
    conclude(found_, least);
    if (!found_) {
      found_.report += last_gap_;
      return found_;
    }
    std::vector<std::string> sizes;
    std::vector<std::string> closed;
    for (std::size_t i = 0; i < reached.size(); ++i) {
      const Knob& knob = space_.knobs[i];
      if (knob.kind == Knob::Kind::size) sizes.push_back(knob.name + "=" + knob.word(reached[i]));
      if (knob.is_closed && knob.words.size() > 1) closed.push_back(knob.name);
    }
    found_.report += text(
        "Judged: ", listed(std::vector(judged_.begin(), judged_.end()), {}, most_listed), "\n");
    if (!sizes.empty()) found_.report += text("Largest sizes: ", listed(sizes, {}, 99), "\n");
    if (const auto tried = found_.passed + found_.uncounted + found_.declined;
        tried < space_.round() && !space_.only)
      found_.report += text("It takes ", space_.round(), " cases to try each hard value once.\n");
    if (!closed.empty())
      found_.report +=
          text("Not varied, unless you choose NAME=any: ", listed(closed, {}, 99), "\n");
    return found_;
  }

  Space space_;
  const Trial& trial_;
  double seconds_;
  double start_ = now();
  double deadline_ = start_ + seconds_;
  double last_time_ = 0;
  std::vector<std::pair<Case, double>> times_;
  std::set<std::string> judged_;
  std::string last_gap_;
  SuiteVerdict found_;
};

}  // namespace

double worst_ratio(const Verdict& verdict) {
  double worst = 0;
  for (const TensorVerdict& each : verdict.tensors) {
    if (each.status == Status::fail)
      worst = std::max(worst, each.ratio > 1 ? each.ratio : HUGE_VAL);
  }
  return worst > 0 ? worst : HUGE_VAL;
}

std::int64_t suite_length(const Space& space) {
  return space.only ? 1 : space.count.value_or(std::max<std::int64_t>(2 * space.round(), 120));
}

SuiteVerdict search(Space space, const Trial& trial, std::optional<double> seconds) {
  return Search(std::move(space), trial, seconds).run();
}

void conclude(SuiteVerdict& verdict, std::int64_t least) {
  std::string out =
      text(with_commas(verdict.passed), verdict.passed == 1 ? " case" : " cases", " passed");
  if (verdict.uncounted > 0) out += text(", ", with_commas(verdict.uncounted), " showed nothing");
  if (verdict.declined > 0) out += text(", the kernel declined ", with_commas(verdict.declined));
  const bool is_mostly_idle = 3 * verdict.passed < verdict.uncounted + verdict.declined;
  verdict.status = status_of(false, is_mostly_idle || verdict.passed < least);
  verdict.tensors.clear();
  verdict.report = text(verdict ? "PASS: " : "INCONCLUSIVE: ", out, ".",
                        is_mostly_idle          ? " Choose only what the kernel supports."
                        : verdict || least == 1 ? ""
                                                : " Give it more seconds.",
                        "\n");
}

}  // namespace goldshard::cases
