#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <goldshard/comm/group.hpp>

namespace goldshard {

struct MeshAxis {
  std::string name;
  /// One axis of a mesh may give -1, and takes the devices that are left.
  int size = 1;

  friend bool operator==(const MeshAxis&, const MeshAxis&) = default;
};

struct MeshOptions {
  /// Host h owns this many devices, numbered from h · devices_per_host on.
  int devices_per_host = 1;
  /// The device at each place of the mesh, in row-major order. By default 0, 1, 2, ...
  std::vector<int> device_order = {};
};

/// A grid of devices with named axes, as one host sees it. Each rank of the world is a host.
///
///     const Mesh mesh(world, {{"data", -1}, {"model", 2}});
///     const Tensor y = all_reduce(x, mesh.group("model"));
class Mesh {
 public:
  /// Collective. Throws InputError unless the grid has exactly one place for each device.
  Mesh(const Group& world, std::vector<MeshAxis> axes, const MeshOptions& options = {});

  [[nodiscard]] const Group& world() const;
  /// The hosts that share a line along `axis` with this one, directly or through others. With one
  /// device on each host that is the line itself, and a host's rank in it is its coordinate.
  [[nodiscard]] const Group& group(std::string_view axis) const;

  /// With any -1 replaced.
  [[nodiscard]] const std::vector<MeshAxis>& axes() const;
  [[nodiscard]] int size(std::string_view axis) const;

  [[nodiscard]] int device_count() const;
  /// In ascending order.
  [[nodiscard]] std::vector<int> devices_of(int host) const;
  [[nodiscard]] std::vector<int> local_devices() const { return devices_of(world().rank()); }
  [[nodiscard]] int coordinate(int device, std::string_view axis) const;

  /// The same axes, with the same devices in the same places, on the same hosts.
  friend bool operator==(const Mesh& a, const Mesh& b);

 private:
  struct Grid;
  std::shared_ptr<const Grid> grid_;
};

/// "(data=4, model=2)".
[[nodiscard]] std::string to_string(const Mesh& mesh);

}  // namespace goldshard
