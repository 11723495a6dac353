// Draws hard cases. The knobs take turns: in each case one of them has one of its hard values, and
// the others are mostly small and plain, so that nothing hides the fault and the case stays cheap.
// A round of turns has every hard value once, in a shuffled order.

#include "judge/cases/space.hpp"

#include <algorithm>
#include <array>
#include <sstream>

#include "core/flags.hpp"
#include "core/text.hpp"

namespace goldshard::cases {
namespace {

// Beyond this many, a range's sizes thin out, so that a huge range takes little memory.
constexpr std::int64_t dense_sizes = std::int64_t{1} << 18;
constexpr std::int64_t ordinary_size = 37;

// Those before `far` are cheap.
enum class Edge { least, few, prime, whole_tiles, after_tile, before_tile, far, i16, u16, most };
constexpr std::size_t edges = static_cast<std::size_t>(Edge::most) + 1;

bool tries_all(const Knob& knob) {
  return knob.is_listed || knob.count() <= edges;
}

std::size_t nearest(const Knob& knob, std::int64_t size) {
  const auto place = std::lower_bound(knob.sizes.begin(), knob.sizes.end() - 1, size);
  return static_cast<std::size_t>(place - knob.sizes.begin());
}

std::size_t hard_size(const Knob& knob, Edge edge, Dice& dice) {
  constexpr std::array primes{5, 7, 13, 23, 37, 61, 97, 131, 193, 251, 389};
  const std::int64_t tiles = (std::int64_t{8} << dice.below(6)) * (1 + dice.below(3));
  const std::int64_t ragged = 129 + 2 * dice.below(60);
  // In the order of `Edge`. A count that wraps shows only once a whole tile lies beyond it.
  const std::array<std::int64_t, edges> sizes{0,
                                              knob.sizes[1 + dice.below(3)],
                                              primes[dice.below(primes.size())],
                                              tiles,
                                              tiles + 1,
                                              tiles - 1,
                                              (1024 << dice.below(3)) + dice.below(3) * ragged,
                                              (1 << 15) + ragged,
                                              (1 << 16) + ragged,
                                              knob.sizes.back()};
  const std::int64_t size = sizes[static_cast<std::size_t>(edge)];
  // An edge that lies outside the range gives way to a random size.
  if (edge != Edge::least && (size < knob.sizes[0] || size > knob.sizes.back()))
    return static_cast<std::size_t>(dice.below(std::ssize(knob.sizes)));
  return nearest(knob, size);
}

std::size_t turns_of(const Knob& knob) {
  if (knob.kind != Knob::Kind::size) return knob.count() - 1;
  return !tries_all(knob) ? edges : knob.count() > 1 ? knob.count() : 0;
}

// What a knob has while it is another's turn.
std::size_t beside(const Knob& knob, const std::string& featured, Dice& dice) {
  const auto any = static_cast<std::size_t>(dice.below(static_cast<std::int64_t>(knob.count())));
  if (knob.kind == Knob::Kind::option) return dice.one_in(3) ? 0 : any;
  if (knob.kind == Knob::Kind::size) {
    if (tries_all(knob)) return any;
    const auto cheap = static_cast<Edge>(dice.below(static_cast<int>(Edge::far)));
    if (dice.one_in(2)) return hard_size(knob, cheap, dice);
    return std::min(knob.count() - 1, nearest(knob, knob.sizes[0] + 1 + dice.below(70)));
  }
  // Large scores need large queries and keys, and a sum stalls if both operands have a mean.
  const auto same = std::find(knob.words.begin(), knob.words.end(), featured);
  if (same != knob.words.end() && dice.one_in(4)) return same - knob.words.begin();
  return dice.one_in(5) ? any : 0;
}

// Halves the largest size but that of `spared`, if one can be halved.
bool halve(const std::vector<Knob>& knobs, Case& own, std::size_t spared, Dice& dice) {
  std::optional<std::size_t> largest;
  const auto size = [&](std::size_t i) { return knobs[i].sizes[own.picks[i]]; };
  for (std::size_t i = 0; i < knobs.size(); ++i) {
    if (knobs[i].kind != Knob::Kind::size || i == spared || own.picks[i] == 0) continue;
    if (!largest || size(i) > size(*largest)) largest = i;
  }
  if (!largest) return false;
  const std::size_t half = nearest(knobs[*largest], size(*largest) / 2 + dice.below(2));
  own.picks[*largest] = std::min(half, own.picks[*largest] - 1);
  return true;
}

// "64", "1..4096" or "32..4096/32".
std::vector<std::int64_t> parse_sizes(const std::string& part) {
  const std::size_t dots = part.find("..");
  const std::int64_t least = parse_integer(part.substr(0, dots), {0, std::int64_t{1} << 40});
  if (dots == std::string::npos) return {least};
  const std::size_t slash = part.find('/', dots);
  const std::int64_t most =
      parse_integer(part.substr(dots + 2, slash - dots - 2), {least, std::int64_t{1} << 40});
  return size_knob("", least, most,
                   slash == std::string::npos ? 1 : parse_integer(part.substr(slash + 1), {1}))
      .sizes;
}

void choose(Knob& knob, const std::string& value) {
  knob.is_closed = false;
  if (value == "any" && !std::count(knob.words.begin(), knob.words.end(), value)) return;
  const std::vector<std::string> parts = split_list(value, '|');
  if (knob.kind == Knob::Kind::size) {
    knob.sizes.clear();
    knob.is_listed = value.find("..") == std::string::npos;
    for (const std::string& part : parts) {
      const std::vector<std::int64_t> more = parse_sizes(part);
      knob.sizes.insert(knob.sizes.end(), more.begin(), more.end());
    }
    std::sort(knob.sizes.begin(), knob.sizes.end());
    knob.sizes.erase(std::unique(knob.sizes.begin(), knob.sizes.end()), knob.sizes.end());
    return;
  }
  // An option may have other values than those that "any" tries. Who reads it checks them.
  for (const std::string& part : parts) {
    if (part.empty()) refuse("a value is empty");
    if (knob.kind == Knob::Kind::values && !std::count(knob.words.begin(), knob.words.end(), part))
      refuse("it takes ", listed(knob.words, {}, knob.words.size()));
  }
  knob.words = parts;
}

}  // namespace

std::size_t Knob::count() const {
  return kind == Kind::size ? sizes.size() : is_closed ? 1 : words.size();
}

std::string Knob::word(std::size_t index) const {
  return kind == Kind::size ? std::to_string(sizes.at(index)) : words.at(index);
}

Knob size_knob(std::string name, std::int64_t least, std::int64_t most, std::int64_t step) {
  Knob knob{std::move(name)};
  const std::int64_t last = (most - least) / step;
  for (std::int64_t i = 0; i < last; i += 1 + i / dense_sizes * (i / 4096))
    knob.sizes.push_back(least + i * step);
  knob.sizes.push_back(least + last * step);
  return knob;
}

void Space::narrow(const std::string& choices) {
  std::istringstream stream(choices);
  for (std::string choice; stream >> choice;) {
    const std::size_t equals = choice.find('=');
    const std::string name = choice.substr(0, equals);
    const std::string value = equals == std::string::npos ? "" : choice.substr(equals + 1);
    const auto knob = std::find_if(knobs.begin(), knobs.end(),
                                   [&](const Knob& each) { return each.name == name; });
    try {
      if (value.empty()) refuse("write NAME=VALUE, without spaces");
      if (knob != knobs.end()) {
        choose(*knob, value);
      } else if (name == "seed") {
        seed = parse_integer(value, {0});
      } else if (name == "case") {
        only = parse_integer(value, {0});
      } else if (name == "cases") {
        count = parse_integer(value, {1, 1'000'000});
      } else {
        const auto show = [](const Knob& each) { return each.name; };
        refuse("the names are ", listed(knobs, show, knobs.size()), ", seed and cases");
      }
    } catch (const InputError& error) {
      refuse("cannot use the choice ", excerpt(choice), ": ", error.what());
    }
  }
}

Words Space::words(const Case& own) const {
  Words all;
  for (std::size_t i = 0; i < knobs.size(); ++i) all[knobs[i].name] = knobs[i].word(own.picks[i]);
  return all;
}

std::string Space::line(const Case& own) const {
  std::string out;
  for (std::size_t i = 0; i < knobs.size(); ++i) {
    const std::string word = knobs[i].word(own.picks[i]);
    if (word != knobs[i].plain) out += text(knobs[i].name, "=", word, " ");
  }
  return text(out, "case=", own.seed);
}

std::int64_t Space::round() const {
  std::size_t turns = 1;
  for (const Knob& knob : knobs) turns += turns_of(knob);
  return static_cast<std::int64_t>(turns);
}

Case Space::draw(std::int64_t number) const {
  Dice dice(seed, 2 * number);
  Case own{std::vector<std::size_t>(knobs.size()), only.value_or(dice.below(1'000'000))};
  if (only) return own;

  // Each round opens with an ordinary case, on which a gross fault is easiest to name.
  std::vector<std::pair<std::size_t, std::size_t>> turns{{knobs.size(), 0}};
  Dice order(seed, 2 * (number / round()) + 1);
  for (std::size_t i = 0; i < knobs.size(); ++i) {
    for (std::size_t turn = 0; turn < turns_of(knobs[i]); ++turn)
      turns.insert(turns.begin() + 1 + order.below(std::ssize(turns)), {i, turn});
  }
  const auto [featured, turn] = turns[number % round()];
  std::string word;
  if (featured < knobs.size()) {
    const Knob& knob = knobs[featured];
    own.picks[featured] = knob.kind != Knob::Kind::size ? turn + 1
                          : tries_all(knob)             ? turn
                                            : hard_size(knob, static_cast<Edge>(turn), dice);
    word = knob.word(own.picks[featured]);
  }
  for (std::size_t i = 0; i < knobs.size(); ++i) {
    if (number == 0 && knobs[i].kind == Knob::Kind::size)
      own.picks[i] = nearest(knobs[i], ordinary_size);
    if (number != 0 && i != featured) own.picks[i] = beside(knobs[i], word, dice);
  }
  while (cost(own) > 1.0 / 64 && halve(knobs, own, featured, dice)) continue;
  while (cost(own) > 1 && halve(knobs, own, knobs.size(), dice)) continue;
  return own;
}

Dice::Dice(std::uint64_t seed, std::uint64_t stream) : state_(seed) {
  state_ = next() + stream;
  state_ = next();
}

// SplitMix64 (Steele, Lea and Flood, 2014).
std::uint64_t Dice::next() {
  std::uint64_t z = state_ += 0x9E3779B97F4A7C15;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

std::int64_t Dice::below(std::int64_t bound) {
  return static_cast<std::int64_t>(next() % static_cast<std::uint64_t>(bound));
}

}  // namespace goldshard::cases
