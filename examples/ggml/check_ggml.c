/* Runs ggml's CPU kernels through goldshard's suites. docs/kernels.md says how to build it.
 *
 *     check_ggml OP [CHOICES] */
#include <ggml-cpu.h>
#include <goldshard/kernels/judge.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct ggml_tensor Tensor;
static struct ggml_context* ctx;

/* ggml lists the axes from the innermost. */
static Tensor* input(GoldshardCall* call, const char* name) {
  const GoldshardTensor* x = goldshard_input(call, name);
  int64_t sizes[4];
  for (int i = 0; i < x->ndim; ++i) sizes[i] = x->shape[x->ndim - 1 - i];
  const int is_id = x->dtype.code == 0;
  const enum ggml_type type = x->dtype.bits == 16 ? GGML_TYPE_F16 : GGML_TYPE_F32;
  Tensor* own = ggml_new_tensor(ctx, is_id ? GGML_TYPE_I32 : type, x->ndim, sizes);
  if (!is_id) own->data = x->data;
  for (int64_t i = 0; is_id && i < sizes[0]; ++i)
    ((int32_t*)own->data)[i] = (int32_t)((int64_t*)x->data)[i];
  return own;
}

static Tensor* by_head(Tensor* x) {
  return ggml_permute(ctx, x, 0, 2, 1, 3);
}

static Tensor* graph_of(const char* op, GoldshardCall* call) {
#define IS(name) (strcmp(op, name) == 0)
#define IN(name) input(call, name)
  const char* given = goldshard_option(call, "eps");
  const float eps = given ? strtof(given, NULL) : 0;
  if (IS("relu")) return ggml_relu(ctx, IN("x"));
  if (IS("silu")) return ggml_silu(ctx, IN("x"));
  if (IS("gelu")) return ggml_gelu_erf(ctx, IN("x"));
  if (IS("gelu_tanh")) return ggml_gelu(ctx, IN("x"));
  if (IS("swiglu")) return ggml_swiglu_split(ctx, IN("gate"), IN("up"));
  if (IS("softmax")) return ggml_soft_max(ctx, IN("x"));
  if (IS("sum")) return ggml_sum_rows(ctx, IN("x"));
  if (IS("embedding")) return ggml_get_rows(ctx, IN("weight"), IN("ids"));
  if (IS("rms_norm")) return ggml_mul(ctx, ggml_rms_norm(ctx, IN("x"), eps), IN("weight"));
  if (IS("layer_norm"))
    return ggml_add(ctx, ggml_mul(ctx, ggml_norm(ctx, IN("x"), eps), IN("weight")), IN("bias"));
  if (IS("matmul")) return ggml_mul_mat(ctx, ggml_cont(ctx, ggml_transpose(ctx, IN("b"))), IN("a"));
  if (IS("rotary")) {
    Tensor* x = IN("x");
    Tensor* positions = ggml_cast(ctx, ggml_arange(ctx, 0, (float)x->ne[2], 1), GGML_TYPE_I32);
    return ggml_rope(ctx, x, positions, (int)x->ne[0], GGML_ROPE_TYPE_NEOX);
  }
  if (!IS("attention")) return NULL;
  Tensor* q = by_head(ggml_cast(ctx, IN("q"), GGML_TYPE_F32)); /* Choose mask=none. */
  return ggml_flash_attn_ext(ctx, q, by_head(IN("k")), by_head(IN("v")), NULL,
                             1 / sqrtf((float)q->ne[0]), 0, 0);
}

static int run(GoldshardCall* call, void* op) {
  ctx = ggml_init((struct ggml_init_params){.mem_size = (size_t)1 << 30});
  Tensor* y = graph_of(op, call);
  if (y) {
    const GoldshardTensor* out = goldshard_result(call, "out");
    y = ggml_cast(ctx, y, out->dtype.bits == 16 ? GGML_TYPE_F16 : GGML_TYPE_F32);
    y->data = out->data;
    struct ggml_cgraph* graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, y);
    ggml_graph_compute_with_ctx(ctx, graph, 1);
  }
  ggml_free(ctx);
  return 0;
}

int main(int argc, char** argv) {
  const GoldshardStatus status =
      goldshard_check_kernel(argv[1], argc > 2 ? argv[2] : "", run, argv[1]);
  fputs(goldshard_report(), stdout);
  return (int)status;
}
