/* The judge and the suites for C, and for any language that can call it. docs/kernels.md has an
 * example. No exception leaves these functions, and any number of threads may call them. */
#ifndef GOLDSHARD_KERNELS_JUDGE_H
#define GOLDSHARD_KERNELS_JUDGE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* DLPack's DLTensor. Include dlpack.h first to have that very type; this one has its layout. */
#ifdef DLPACK_DLPACK_H_
typedef DLTensor GoldshardTensor;
#else
typedef struct {
  void* data;
  struct {
    int32_t device_type; /* 1 is the CPU. */
    int32_t device_id;
  } device;
  int32_t ndim;
  struct {
    uint8_t code; /* 0 is int, 1 unsigned, 2 float, 4 bfloat and 6 bool. */
    uint8_t bits;
    uint16_t lanes; /* 1 */
  } dtype;
  int64_t* shape;
  int64_t* strides; /* In elements. NULL stands for row-major order. */
  uint64_t byte_offset;
} GoldshardTensor;
#endif

typedef struct {
  const char* name;
  GoldshardTensor tensor;
} GoldshardNamedTensor;

typedef enum {
  goldshard_pass,
  goldshard_inconclusive,
  goldshard_fail,
  /* The arguments could not be used, or memory ran out. */
  goldshard_error
} GoldshardStatus;

/* Whether rounding explains a kernel's results for these inputs. The tensors must be in memory that
 * the CPU can read. `options` is NULL, or as in "eps=1e-5 allow=tf32". */
GoldshardStatus goldshard_judge(const char* op, const char* options,
                                const GoldshardNamedTensor* inputs, size_t input_count,
                                const GoldshardNamedTensor* results, size_t result_count);

/* One case of a suite. It and all that comes from it last until the kernel returns. */
typedef struct GoldshardCall GoldshardCall;
/* Anything but 0 fails the case. */
typedef int (*GoldshardKernel)(GoldshardCall* call, void* user);

/* Runs `kernel` on the op's hard cases until one fails, and then shrinks that one. `choices` is
 * NULL, or says what the kernel supports, as in "dtype=f16|bf16 D=64|128". */
GoldshardStatus goldshard_check_kernel(const char* op, const char* choices, GoldshardKernel kernel,
                                       void* user);

/* An input in row-major order, or NULL if the case lacks it. */
const GoldshardTensor* goldshard_input(GoldshardCall* call, const char* name);
/* Room for a result, full of NaNs. Each result that the kernel asks for is judged, and a kernel
 * that asks for none declines the case. A name that the op lacks gives NULL, and ends the suite
 * with an error. */
const GoldshardTensor* goldshard_result(GoldshardCall* call, const char* name);
/* An option's value, or NULL if the case leaves it out. */
const char* goldshard_option(GoldshardCall* call, const char* name);

/* The report or the error of this thread's last check. It lasts until the next. */
const char* goldshard_report(void);

#ifdef __cplusplus
}
#endif

#endif
