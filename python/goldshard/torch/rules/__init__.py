"""ATen's ops in the arithmetic of src/judge/bounds. A rule names the steps, and C++ does them."""

from goldshard.torch.calls import words
from goldshard.torch.rules import convolutions, elementwise, norms, reductions
from goldshard.torch.rules.step import Rule

RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **reductions.RULES,
    **norms.RULES,
    **convolutions.RULES,
}
LOGICAL = elementwise.LOGICAL
# Their results are among their inputs, or their rules say where they round.
UNROUNDED = elementwise.UNROUNDED | {"amax", "amin", "max", "min"}

# For these, PyTorch's own decomposition into the ops above is the formula. It is a list, and not
# all that PyTorch has, since watched_test.py must have shown that the kernel rounds no more.
DECOMPOSED = words("""
    _log_softmax_backward_data _prelu_kernel _prelu_kernel_backward _softmax_backward_data
    _weight_norm_interface addcdiv addcmul binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits celu elu elu_backward gelu gelu_backward glu glu_backward
    hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward
    huber_loss huber_loss_backward leaky_relu leaky_relu_backward log_sigmoid_backward
    log_sigmoid_forward mish mish_backward
    mse_loss mse_loss_backward nan_to_num native_dropout_backward
    nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward sigmoid_backward
    silu silu_backward smooth_l1_loss smooth_l1_loss_backward softplus softplus_backward
    tanh_backward threshold threshold_backward xlogy
""")
