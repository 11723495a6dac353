#pragma once

// Why a tensor is wrong, for `op` and `compare` alike. docs/reports.md says what each means.
namespace goldshard::cause {

inline constexpr const char* attention_mask = "attention-mask";
inline constexpr const char* attention_scale = "attention-scale";
inline constexpr const char* attention_sink = "attention-sink";
inline constexpr const char* bias_per_rank = "bias-per-rank";
inline constexpr const char* block_axis = "block-axis";
inline constexpr const char* double_counted = "double-counted";
inline constexpr const char* early_saturation = "early-saturation";
inline constexpr const char* epsilon = "epsilon";
inline constexpr const char* expert_weights = "expert-weights";
inline constexpr const char* group_offsets = "group-offsets";
inline constexpr const char* kv_heads = "kv-heads";
inline constexpr const char* local_positions = "local-positions";
inline constexpr const char* local_statistic = "local-statistic";
inline constexpr const char* lost_keys = "lost-keys";
inline constexpr const char* lost_terms = "lost-terms";
inline constexpr const char* mean_of_means = "mean-of-means";
inline constexpr const char* missing = "missing";
inline constexpr const char* missing_bias = "missing-bias";
inline constexpr const char* missing_cap = "missing-cap";
inline constexpr const char* missing_offset = "missing-offset";
inline constexpr const char* missing_reduce = "missing-reduce";
inline constexpr const char* missing_saturation = "missing-saturation";
inline constexpr const char* narrow_accumulator = "narrow-accumulator";
inline constexpr const char* narrow_operands = "narrow-operands";
inline constexpr const char* narrow_result = "narrow-result";
inline constexpr const char* non_finite = "non-finite";
inline constexpr const char* not_clipped = "not-clipped";
inline constexpr const char* not_quantized = "not-quantized";
inline constexpr const char* not_updated = "not-updated";
inline constexpr const char* other_activation = "other-activation";
inline constexpr const char* other_hardware = "other-hardware";
inline constexpr const char* overwrite = "overwrite";
inline constexpr const char* padded_vocabulary = "padded-vocabulary";
inline constexpr const char* permuted = "permuted";
inline constexpr const char* replica_as_shard = "replica-as-shard";
inline constexpr const char* replicas_differ = "replicas-differ";
inline constexpr const char* rotary_pairs = "rotary-pairs";
inline constexpr const char* rotary_precision = "rotary-precision";
inline constexpr const char* rotary_table = "rotary-table";
inline constexpr const char* rounding = "rounding";
inline constexpr const char* routing = "routing";
inline constexpr const char* scale_inverted = "scale-inverted";
inline constexpr const char* scale_rule = "scale-rule";
inline constexpr const char* scale_twice = "scale-twice";
inline constexpr const char* scaled = "scaled";
inline constexpr const char* shape = "shape";
inline constexpr const char* step_count = "step-count";
inline constexpr const char* swapped_nibbles = "swapped-nibbles";
inline constexpr const char* swizzled_scales = "swizzled-scales";
inline constexpr const char* tf32 = "tf32";
inline constexpr const char* truncation = "truncation";
inline constexpr const char* unchanged = "unchanged";
inline constexpr const char* unknown = "unknown";
inline constexpr const char* weight_decay = "weight-decay";
inline constexpr const char* wrong_group = "wrong-group";
inline constexpr const char* zeroed = "zeroed";

}  // namespace goldshard::cause
