#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/mesh/partition_spec.hpp>
#include <goldshard/tensor/views.hpp>

namespace goldshard {

/// A tensor that is spread over a mesh. Each host keeps the shards of its own devices only.
class GlobalArray {
  struct Operand {
    Operand(const GlobalArray& x) : array(&x) {}  // NOLINT(google-explicit-constructor)
    Operand(double x) : number(x) {}              // NOLINT(google-explicit-constructor)

    const GlobalArray* array = nullptr;
    double number = 0;
  };

 public:
  /// From one tensor for each of `mesh.local_devices()`, shaped like its `device_slice`.
  GlobalArray(Shape shape, Mesh mesh, PartitionSpec spec, const std::vector<Tensor>& values);

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] DType dtype() const { return shards_.front().value.dtype(); }
  [[nodiscard]] const Mesh& mesh() const { return mesh_; }
  /// With an entry for every dimension.
  [[nodiscard]] const PartitionSpec& spec() const { return spec_; }
  /// One for each of `mesh().local_devices()`.
  [[nodiscard]] const std::vector<Shard>& shards() const { return shards_; }

  // Elementwise, with a number or with an array that is placed in the same way.
  friend GlobalArray operator+(Operand a, Operand b) { return combine('+', a, b); }
  friend GlobalArray operator-(Operand a, Operand b) { return combine('-', a, b); }
  friend GlobalArray operator*(Operand a, Operand b) { return combine('*', a, b); }
  friend GlobalArray operator/(Operand a, Operand b) { return combine('/', a, b); }

 private:
  static GlobalArray combine(char op, Operand a, Operand b);

  Shape shape_;
  Mesh mesh_;
  PartitionSpec spec_;
  std::vector<Shard> shards_;
};

struct HostToGlobalOptions {
  /// By default it is inferred. If it is given, a host may pass all of a dimension instead of its
  /// own part; so the shape of a dense tensor here spreads that tensor over the mesh.
  std::optional<Shape> global_shape = {};
};

/// The array whose `host_slice` is `local`. No element moves between hosts, but the call is
/// collective: hosts that disagree on the shape, dtype or spec, or on the values of a shard that
/// they share, all get a CommError.
///
/// Along each dimension, the global size is the local size times the number of different parts that
/// the hosts hold. Two hosts that each pass [4, 6] on a (data=2, model=2) mesh make [8, 6] under
/// {"data"}, [4, 6] under {{}, "model"}, and [4, 12] under {"model", "data"}. If the hosts' parts
/// overlap without being equal, give `global_shape`.
[[nodiscard]] GlobalArray host_to_global(const Tensor& local, const Mesh& mesh,
                                         const PartitionSpec& spec,
                                         const HostToGlobalOptions& options = {});
[[nodiscard]] std::map<std::string, GlobalArray> host_to_global(
    const std::map<std::string, Tensor>& locals, const Mesh& mesh, const PartitionSpec& spec);

/// This host's `host_slice` of `x`; for all of `x`, reshard it to `replicated()` first. Local.
/// Throws InputError if the host's shards do not fill a rectangle; use `shards()` then.
[[nodiscard]] Tensor global_to_host(const GlobalArray& x);
[[nodiscard]] std::map<std::string, Tensor> global_to_host(
    const std::map<std::string, GlobalArray>& arrays);

/// Applies `fn`, which must keep the shape, to each local shard. Two arrays need the same shape,
/// mesh and spec. Local.
[[nodiscard]] GlobalArray elementwise(const GlobalArray& x,
                                      const std::function<Tensor(const Tensor&)>& fn);
[[nodiscard]] GlobalArray elementwise(
    const GlobalArray& a, const GlobalArray& b,
    const std::function<Tensor(const Tensor&, const Tensor&)>& fn);

/// The same values under another spec. A host receives only what it lacks, and that once.
/// Collective.
[[nodiscard]] GlobalArray reshard(const GlobalArray& x, const PartitionSpec& spec);

}  // namespace goldshard
