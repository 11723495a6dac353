#pragma once

// The whole library, layer by layer. Left out are interop/eigen.hpp, which needs Eigen, and
// comm/plugin.hpp, which is for authors of plug-ins.
//
// The library throws, and never prints or exits. A tensor or a handle that has been moved from can
// only be assigned to or destroyed.

#include <goldshard/core/buffer.hpp>
#include <goldshard/core/dtype.hpp>
#include <goldshard/core/error.hpp>
#include <goldshard/core/shape.hpp>
#include <goldshard/core/slice.hpp>
#include <goldshard/core/threads.hpp>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/group_ref.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/tensor.hpp>
#include <goldshard/tensor/views.hpp>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/autodiff/variable.hpp>

#include <goldshard/nn/attention.hpp>
#include <goldshard/nn/block_formats.hpp>
#include <goldshard/nn/functions.hpp>
#include <goldshard/nn/layers.hpp>
#include <goldshard/nn/loss.hpp>
#include <goldshard/nn/mma.hpp>
#include <goldshard/nn/parameter.hpp>
#include <goldshard/nn/quantize.hpp>
#include <goldshard/nn/quantized_linear.hpp>
#include <goldshard/nn/routing.hpp>

#include <goldshard/comm/backend.hpp>
#include <goldshard/comm/collectives.hpp>
#include <goldshard/comm/group.hpp>
#include <goldshard/comm/observer.hpp>
#include <goldshard/comm/reduce_op.hpp>
#include <goldshard/comm/run_ranks.hpp>
#include <goldshard/comm/sums.hpp>

#include <goldshard/mesh/global_array.hpp>
#include <goldshard/mesh/mesh.hpp>
#include <goldshard/mesh/partition_spec.hpp>

#include <goldshard/parallel/context.hpp>
#include <goldshard/parallel/experts.hpp>
#include <goldshard/parallel/groups.hpp>
#include <goldshard/parallel/heads.hpp>
#include <goldshard/parallel/linear.hpp>
#include <goldshard/parallel/linear_format.hpp>
#include <goldshard/parallel/norms.hpp>
#include <goldshard/parallel/pipeline.hpp>
#include <goldshard/parallel/quantized_linear.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/parallel/sharding.hpp>
#include <goldshard/parallel/vocabulary.hpp>

#include <goldshard/optim/optimizer.hpp>
#include <goldshard/optim/rules.hpp>

#include <goldshard/testing/check_gradients.hpp>
#include <goldshard/testing/conformance.hpp>
#include <goldshard/testing/same_bits.hpp>
#include <goldshard/testing/verdict.hpp>

#include <goldshard/kernels/judge.hpp>
#include <goldshard/kernels/suite.hpp>
