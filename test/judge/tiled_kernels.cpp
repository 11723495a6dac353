#include "judge/tiled_kernels.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace goldshard::test {

using Index = std::int64_t;

int Mutator::variant(const char* site, std::initializer_list<const char*> changes) {
  if (mutation_.site != nullptr) return site == mutation_.site ? mutation_.variant : -1;
  if (std::find(met_.begin(), met_.end(), site) != met_.end()) return -1;
  met_.push_back(site);
  int number = 0;
  for (const char* change : changes) possible.push_back({site, number++, change});
  return -1;
}

Index Mutator::count(const char* site, Index n) {
  switch (variant(site, {"less 1", "plus 1", "without its tail", "with a whole last tile",
                         "held in 16 bits"})) {
    case 0:
      return n - 1;
    case 1:
      return n + 1;
    case 2:
      return n / 16 * 16;
    case 3:
      return (n + 15) / 16 * 16;
    case 4:
      return static_cast<std::uint16_t>(n);
    default:
      return n;
  }
}

Index Mutator::stride(const char* site, Index n) {
  const int chosen = variant(site, {"plus 1", "padded to a multiple of 4"});
  return chosen == 0 ? n + 1 : chosen == 1 ? (n + 3) / 4 * 4 : n;
}

float Mutator::kept(const char* site, float x) {
  const int chosen = variant(site, {"with the digits of bf16", "with the digits of TF32"});
  if (chosen < 0 || !std::isfinite(x)) return x;
  const std::uint32_t unit = chosen == 0 ? 1U << 16 : 1U << 13;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(x) + unit / 2) & ~(unit - 1));
}

float Mutator::constant(const char* site, float c) {
  const int chosen = variant(site, {"1% larger", "ten times larger", "zero"});
  return chosen == 0 ? c * 1.01F : chosen == 1 ? c * 10 : chosen == 2 ? 0 : c;
}

bool Mutator::guard(const char* site) {
  return variant(site, {"left out"}) < 0;
}

Memory<float> Arguments::in(const std::string& name) {
  auto* data = const_cast<float*>(call.input<float>(name));
  const Index size = call[name].numel();
  if (!is_plain) return {data, size};
  copies[name].assign(size + 2 * Memory<float>::room, 0);
  return {std::copy_n(data, size, &copies[name][Memory<float>::room]) - size, size};
}

Memory<float> Arguments::out(const std::string& name) {
  const Index size = numel(call.result_memory(name).shape);
  if (!is_plain) return {call.result<float>(name), size};
  results.insert(name);
  copies["new " + name].assign(size + 2 * Memory<float>::room, 0);
  return {&copies["new " + name][Memory<float>::room], size};
}

Memory<const Index> Arguments::ids(const std::string& name) const {
  return {call.input<Index>(name), call[name].numel()};
}

namespace {

constexpr Index tile = 16;
constexpr float infinity = HUGE_VALF;

template <class Body>
void each_tile(Index count, Body body) {
  for (Index first = 0; first < count; first += tile) body(first, std::min(first + tile, count));
}

// Each tile's terms are added up, and then the tiles.
template <class Term>
float total_of(Mutator& m, const char* site, Index count, Term term) {
  float total = 0;
  each_tile(count, [&](Index first, Index end) {
    float part = 0;
    for (Index i = first; i < end; ++i) part += term(i);
    total = m.kept(site, total + part);
  });
  return total;
}

void matmul(Arguments& args, Mutator& m) {
  const auto a = args.in("a"), b = args.in("b"), out = args.out("out");
  const Index k_size = args.call.size("K"), n_size = args.call.size("N");
  const Index lda = m.stride("a's stride", k_size), ldb = m.stride("b's stride", n_size);
  const Index ldc = m.stride("out's stride", n_size), terms = m.count("the terms", k_size);
  each_tile(m.count("the rows", args.call.size("M")), [&](Index i0, Index i1) {
    each_tile(m.count("the columns", n_size), [&](Index j0, Index j1) {
      for (Index i = i0; i < i1; ++i) {
        for (Index j = j0; j < j1; ++j) {
          const float start = m.guard("the clearing of out") ? 0 : out[i * ldc + j];
          out[i * ldc + j] = start + total_of(m, "the accumulator", terms, [&](Index k) {
                               return m.kept("a", a[i * lda + k]) * m.kept("b", b[k * ldb + j]);
                             });
        }
      }
    });
  });
}

// The running maximum of a row, and the sum of the exponentials below it.
struct Running {
  float top;
  float total = 0;

  // Returns the factor by which earlier terms shrink.
  float raise(Mutator& m, float tile_top) {
    const float next = m.guard("the running maximum") ? std::max(top, tile_top) : 0;
    const bool is_empty = m.guard("the test for an empty row") && next == -infinity;
    const float factor = is_empty ? 1 : std::exp(top - next);
    if (m.guard("the rescaling of the sum")) total *= factor;
    top = next;
    return factor;
  }
  [[nodiscard]] float term(float x) const { return x == -infinity ? 0 : std::exp(x - top); }
};

template <class Value>
Running statistics(Mutator& m, Index count, Value value) {
  Running row{m.guard("the start at -inf") ? -infinity : 0};
  each_tile(count, [&](Index first, Index end) {
    float top = -infinity;
    for (Index i = first; i < end; ++i) top = std::max(top, value(i));
    row.raise(m, top);
    float part = 0;
    for (Index i = first; i < end; ++i) part += m.kept("an exponential", row.term(value(i)));
    row.total = m.kept("the sum", row.total + part);
  });
  return row;
}

void softmax(Arguments& args, Mutator& m) {
  const auto x = args.in("x"), out = args.out("out");
  const Index n = args.call.size("N");
  for (Index row = 0; row < m.count("the rows", args.call.size("rows")); ++row) {
    const Index from = row * m.stride("x's stride", n), to = row * m.stride("out's stride", n);
    const Running all =
        statistics(m, m.count("the terms", n), [&](Index i) { return x[from + i]; });
    for (Index i = 0; i < m.count("the stores", n); ++i)
      out[to + i] = all.term(x[from + i]) / all.total;
  }
}

void cross_entropy(Arguments& args, Mutator& m) {
  const auto x = args.in("logits"), dy = args.in("out.grad");
  const auto out = args.out("out"), dx = args.out("logits.grad");
  const auto labels = args.ids("labels");
  const Index n = args.call.size("V");
  for (Index row = 0; row < m.count("the rows", args.call.size("rows")); ++row) {
    const Index at = row * m.stride("the stride", n), label = labels[row];
    const Running all = statistics(m, m.count("the terms", n), [&](Index i) { return x[at + i]; });
    const bool is_ignored = label == -100;
    out[row] = is_ignored && m.guard("the ignored loss")
                   ? 0
                   : std::log(all.total) - m.kept("the label's logit", x[at + label] - all.top);
    const float factor = is_ignored && m.guard("the ignored gradient") ? 0 : dy[row];
    for (Index i = 0; i < m.count("the gradient's stores", n); ++i) {
      const float target = i == label ? m.constant("the target", 1) : 0;
      dx[at + i] = factor * (all.term(x[at + i]) / all.total - target);
    }
  }
}

void rms_norm(Arguments& args, Mutator& m) {
  const auto x = args.in("x"), w = args.in("weight"), dy = args.in("out.grad");
  const auto out = args.out("out"), dx = args.out("x.grad"), dw = args.out("weight.grad");
  const Index n = args.call.size("N");
  for (Index i = 0; i < n && m.guard("the clearing of weight.grad"); ++i) dw[i] = 0;
  for (Index row = 0; row < m.count("the rows", args.call.size("rows")); ++row) {
    const Index at = row * m.stride("the stride", n);
    const float squares = total_of(m, "the sum of squares", m.count("the terms", n),
                                   [&](Index i) { return x[at + i] * x[at + i]; });
    const float r = m.kept("the inverse root", 1 / std::sqrt(squares / m.count("the divisor", n) +
                                                             m.constant("epsilon", 1e-6F)));
    const float mean = total_of(m, "the gradient's sum", m.count("the gradient's terms", n),
                                [&](Index i) { return dy[at + i] * w[i] * x[at + i] * r; }) /
                       n;
    for (Index i = 0; i < m.count("the stores", n); ++i) {
      const float h = x[at + i] * r;
      out[at + i] = h * w[i];
      dx[at + i] = r * (dy[at + i] * w[i] - h * mean);
      dw[i] = m.kept("weight.grad", dw[i] + dy[at + i] * h);
    }
  }
}

void layer_norm(Arguments& args, Mutator& m) {
  const auto x = args.in("x"), w = args.in("weight"), b = args.in("bias"), out = args.out("out");
  const Index n = args.call.size("N");
  for (Index row = 0; row < m.count("the rows", args.call.size("rows")); ++row) {
    const Index at = row * m.stride("the stride", n);
    const float mean =
        total_of(m, "the sum", m.count("the mean's terms", n), [&](Index i) { return x[at + i]; }) /
        n;
    const float centre = m.guard("the second pass") ? mean : 0;
    const float squares =
        total_of(m, "the sum of squares", m.count("the variance's terms", n),
                 [&](Index i) { return (x[at + i] - centre) * (x[at + i] - centre); });
    const float variance = squares / m.count("the divisor", n) - (mean - centre) * mean;
    const float r = 1 / std::sqrt(variance + m.constant("epsilon", 1e-5F));
    for (Index i = 0; i < m.count("the stores", n); ++i)
      out[at + i] = m.kept("the deviation", x[at + i] - mean) * r * w[i] + b[i];
  }
}

void gelu_tanh(Arguments& args, Mutator& m) {
  const auto x = args.in("x"), out = args.out("out");
  each_tile(m.count("the elements", x.size), [&](Index first, Index end) {
    for (Index i = first; i < end; ++i) {
      const float cube = m.constant("the cube's factor", 0.044715F) * x[i] * x[i] * x[i];
      float inner = m.kept("the argument", m.constant("the root", 0.7978845608F) * (x[i] + cube));
      if (m.guard("the clamp")) inner = std::clamp(inner, -20.0F, 20.0F);
      const float e = m.kept("the exponential", std::exp(2 * inner));
      out[i] = m.constant("the half", 0.5F) * x[i] * (1 + (e - 1) / (e + 1));
    }
  });
}

void rotary(Arguments& args, Mutator& m) {
  const auto x = args.in("x"), out = args.out("out");
  const Index length = args.call.size("T"), heads = args.call.size("H"), d = args.call.size("D");
  for (Index token = 0; token < m.count("the tokens", args.call.size("B") * length); ++token) {
    const Index position = m.guard("the restart of positions") ? token % length : token;
    for (Index i = 0; i < m.count("the pairs", d / 2); ++i) {
      const float frequency = std::pow(m.constant("the base", 10000), -2.0F * i / d);
      const float angle = m.kept("the angle", position * m.kept("the frequency", frequency));
      const float c = m.kept("the cosine", std::cos(angle)), s = std::sin(angle);
      for (Index head = 0; head < heads; ++head) {
        const Index at =
            (token * m.stride("the heads", heads) + head) * m.stride("the width", d) + i;
        const Index other = at + m.stride("the partner", d / 2);
        out[at] = x[at] * c - x[other] * s;
        out[other] = x[other] * c + x[at] * s;
      }
    }
  }
}

void attention(Arguments& args, Mutator& m) {
  const auto q = args.in("q"), k = args.in("k"), v = args.in("v"), out = args.out("out");
  const Index t_size = args.call.size("T"), s_size = args.call.size("S"), d = args.call.size("D");
  const Index heads = args.call.size("H"), kv = args.call.size("KV");
  const float scale = m.constant("the scale", 1 / std::sqrt(static_cast<float>(d)));
  for (Index row = 0; row < m.count("the rows", q.size / d); ++row) {
    const Index head = row % heads, t = row / heads % t_size, sample = row / heads / t_size;
    const Index shared = m.guard("the grouping of heads") ? head / (heads / kv) : head % kv;
    const Index first_key = sample * m.stride("the keys of a sample", s_size);
    const auto key_at = [&](Index s) { return ((first_key + s) * kv + shared) * d; };
    const Index seen = m.guard("the causal offset") ? t + 1 + s_size - t_size : t + 1;
    Running all{m.guard("the start at -inf") ? -infinity : 0};
    std::vector<float> total(d);
    each_tile(m.count("the keys", std::clamp<Index>(seen, 0, s_size)), [&](Index first, Index end) {
      std::vector<float> scores;
      for (Index s = first; s < end; ++s) {
        scores.push_back(scale * total_of(m, "a score", m.count("the features", d), [&](Index i) {
                           return q[row * d + i] * k[key_at(s) + i];
                         }));
      }
      const float factor = all.raise(m, *std::max_element(scores.begin(), scores.end()));
      for (float& each : total) each *= m.guard("the rescaling of the result") ? factor : 1;
      for (Index s = first; s < end; ++s) {
        const float p = all.term(scores[s - first]);
        all.total += p;
        for (Index i = 0; i < d; ++i) total[i] += m.kept("a probability", p) * v[key_at(s) + i];
      }
    });
    for (Index i = 0; i < d; ++i)
      out[row * d + i] = seen <= 0 && m.guard("the row without keys") ? 0 : total[i] / all.total;
  }
}

void embedding(Arguments& args, Mutator& m) {
  const auto w = args.in("weight"), dy = args.in("out.grad");
  const auto out = args.out("out"), dw = args.out("weight.grad");
  const auto ids = args.ids("ids");
  const Index d = args.call.size("D");
  for (Index i = 0; i < m.count("the cleared elements", dw.size); ++i) dw[i] = 0;
  for (Index row = 0; row < m.count("the rows", ids.size); ++row) {
    const Index at = m.count("the id", ids[row]) * m.stride("the table's stride", d);
    for (Index i = 0; i < m.count("the features", d); ++i) {
      out[row * d + i] = w[at + i];
      const float before = m.guard("the accumulation") ? dw[at + i] : 0;
      dw[at + i] = m.kept("the gradient", before + dy[row * m.stride("out.grad's stride", d) + i]);
    }
  }
}

void adamw(Arguments& args, Mutator& m) {
  const auto w = args.in("weight"), g = args.in("grad");
  const auto m0 = args.in("exp_avg"), v0 = args.in("exp_avg_sq");
  const auto out = args.out("out"), m1 = args.out("exp_avg"), v1 = args.out("exp_avg_sq");
  const auto step = static_cast<float>(args.call.number("step"));
  const float first = m.guard("the first bias correction") ? 1 - std::pow(0.9F, step) : 1;
  const float second = m.guard("the second bias correction") ? 1 - std::pow(0.999F, step) : 1;
  for (Index i = 0; i < m.count("the elements", w.size); ++i) {
    m1[i] = m.kept("the first moment", m0[i] + m.constant("1 - beta1", 0.1F) * (g[i] - m0[i]));
    v1[i] =
        m.kept("the second moment", 0.999F * v0[i] + m.constant("1 - beta2", 1e-3F) * g[i] * g[i]);
    const float root = std::sqrt(v1[i] / second) + m.constant("epsilon", 1e-8F);
    const float decayed = w[i] * (1 - 1e-3F * m.constant("the weight decay", 0.01F));
    out[i] = decayed - m.constant("the rate", 1e-3F) * m.kept("the update", m1[i] / first / root);
  }
}

}  // namespace

const std::vector<TiledKernel>& tiled_kernels() {
  const std::vector<std::string> rows{"rows=32 N=256", "rows=30 N=250"};
  static const std::vector<TiledKernel> all{
      {"matmul", matmul, {"M=64 K=128 N=64", "M=50 K=101 N=70"}},
      {"softmax", softmax, rows},
      {"cross_entropy", cross_entropy, {"rows=32 V=256", "rows=30 V=250 ignored=1"}},
      {"rms_norm", rms_norm, rows},
      {"layer_norm", layer_norm, rows},
      {"gelu_tanh", gelu_tanh, {"rows=4096", "rows=4001"}},
      {"rotary", rotary, {"B=2 T=64 H=4 D=64", "B=2 T=50 H=3 D=42"}},
      {"attention",
       attention,
       {"B=2 T=64 S=64 KV=2 group=2 D=32", "B=2 T=50 S=50 KV=2 group=2 D=40"}},
      {"embedding", embedding, {"V=128 D=64 rows=128", "V=100 D=50 rows=90"}},
      {"adamw", adamw, {"rows=4096 step=1", "rows=4001 step=10"}},
  };
  return all;
}

}  // namespace goldshard::test
