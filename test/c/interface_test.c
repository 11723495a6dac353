#ifdef WITH_DLPACK
#include <dlpack/dlpack.h>
#endif
#include <goldshard/kernels/judge.h>
#include <stdio.h>
#include <string.h>

static int failures;

static void expect(int line, GoldshardStatus found, GoldshardStatus wanted, const char* words) {
  if (found == wanted && strstr(goldshard_report(), words)) return;
  printf("line %d: status %d, and the report is:\n%s\n", line, (int)found, goldshard_report());
  ++failures;
}
#define EXPECT(...) expect(__LINE__, __VA_ARGS__)

static GoldshardNamedTensor floats(const char* name, float* data, int ndim, int64_t* shape) {
  GoldshardNamedTensor x = {name, {data, {1, 0}, ndim, {2, 32, 1}, shape, NULL, 0}};
  return x;
}

static void test_judge(void) {
  float memory[] = {-9, 1, 10, 2, 20, 3, 30};
  float sums[] = {6, 60};
  int64_t shape[] = {2, 3};
  int64_t by_column[] = {1, 2};
  GoldshardNamedTensor x = floats("x", memory, 2, shape);
  const GoldshardNamedTensor out = floats("out", sums, 1, shape);
  x.tensor.byte_offset = sizeof(float);
  EXPECT(goldshard_judge("sum", NULL, &x, 1, &out, 1), goldshard_fail, "FAIL");
  x.tensor.strides = by_column;
  EXPECT(goldshard_judge("sum", "out_dtype=f32 ranks=2", &x, 1, &out, 1), goldshard_pass, "PASS");

  EXPECT(goldshard_judge("total", NULL, &x, 1, &out, 1), goldshard_error, "there is no op");
  EXPECT(goldshard_judge(NULL, NULL, &x, 1, &out, 1), goldshard_error, "null pointer");
  EXPECT(goldshard_judge("sum", "eps=1", &x, 1, &out, 1), goldshard_error, "does not take --eps");
  EXPECT(goldshard_judge("sum", "ranks", &x, 1, &out, 1), goldshard_error, "NAME=VALUE");
  EXPECT(goldshard_judge("sum", NULL, &x, 1, NULL, 0), goldshard_error, "no result");
  EXPECT(goldshard_judge("sum", NULL, NULL, 1, &out, 1), goldshard_error, "null pointer");
  x.tensor.dtype.bits = 24;
  EXPECT(goldshard_judge("sum", NULL, &x, 1, &out, 1), goldshard_error, "24 bits");
  x.tensor.device.device_type = 2;
  EXPECT(goldshard_judge("sum", NULL, &x, 1, &out, 1), goldshard_error, "copy it to the CPU");
}

/* `user` points to the longest row that it gets right. */
static int sum_rows(GoldshardCall* call, void* user) {
  const GoldshardTensor* x = goldshard_input(call, "x");
  float* out = goldshard_result(call, "out")->data;
  const float* values = x->data;
  for (int64_t row = 0; row < x->shape[0]; ++row) {
    double total = 0;
    for (int64_t i = 0; i < x->shape[1] && i < *(int64_t*)user; ++i)
      total += values[row * x->strides[0] + i];
    out[row] = (float)total;
  }
  const int is_as_chosen = strcmp(goldshard_option(call, "ranks"), "1") == 0 &&
                           !goldshard_option(call, "allow") && !goldshard_input(call, "bias");
  return is_as_chosen ? 0 : 5;
}

static int asks_amiss(GoldshardCall* call, void* name) {
  return goldshard_result(call, name) == NULL;
}

static void test_suite(void) {
  int64_t longest = INT64_MAX;
  EXPECT(goldshard_check_kernel("sum", "ranks=1 cases=20", sum_rows, &longest), goldshard_pass,
         "20 cases passed");
  EXPECT(goldshard_check_kernel("sum", "ranks=2", sum_rows, &longest), goldshard_fail,
         "returned 5");
  longest = 100;
  EXPECT(goldshard_check_kernel("sum", "ranks=1", sum_rows, &longest), goldshard_fail, " N=101 ");
  EXPECT(goldshard_check_kernel("sum", NULL, asks_amiss, "y"), goldshard_error, "no result \"y\"");
  EXPECT(goldshard_check_kernel("sum", NULL, asks_amiss, NULL), goldshard_error, "null pointer");
  EXPECT(goldshard_check_kernel("sum", NULL, NULL, NULL), goldshard_error, "null pointer");
}

int main(void) {
  test_judge();
  test_suite();
  return failures;
}
