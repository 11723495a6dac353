#include <goldshard/mesh/mesh.hpp>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include <goldshard/comm/collectives.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

constexpr std::int64_t max_devices = 1 << 16;

std::string describe(const std::vector<MeshAxis>& axes) {
  std::string out;
  for (const MeshAxis& axis : axes) out += text(out.empty() ? "" : ", ", axis.name, "=", axis.size);
  return text("(", out, ")");
}

std::vector<MeshAxis> with_inferred_size(std::vector<MeshAxis> axes, std::int64_t devices) {
  const std::string given = describe(axes);
  std::set<std::string> names;
  MeshAxis* open = nullptr;
  std::int64_t places = 1;
  for (MeshAxis& axis : axes) {
    if (axis.name.empty() || !names.insert(axis.name).second) {
      refuse("Mesh: each axis of ", given, " needs a name of its own");
    }
    if (axis.size == -1 && open == nullptr) {
      open = &axis;
    } else if (axis.size < 1) {
      refuse("Mesh: the sizes of ", given, " must be positive, but for one that may be -1");
    } else {
      places = std::min(places * axis.size, devices + 1);
    }
  }
  if (open != nullptr ? devices % places != 0 : devices != places) {
    refuse("Mesh: ", given, " does not fit ", devices,
           " devices, which is the world's size times devices_per_host");
  }
  if (open != nullptr) open->size = static_cast<int>(devices / places);
  return axes;
}

// The row-major place of each device: the inverse of `order`.
std::vector<int> places_of_devices(const std::vector<int>& order, std::int64_t devices) {
  std::vector<int> places(devices);
  std::iota(places.begin(), places.end(), 0);
  if (order.empty()) return places;
  std::vector<int> sorted = order;
  std::sort(sorted.begin(), sorted.end());
  if (sorted != places) {
    refuse("Mesh: device_order ", Shape(order.begin(), order.end()), " must list each of the ",
           devices, " devices once");
  }
  for (int place = 0; place < devices; ++place) places[order[place]] = place;
  return places;
}

}  // namespace

struct Mesh::Grid {
  Group world;
  std::vector<MeshAxis> axes;
  int devices_per_host = 1;
  std::vector<int> places;
  std::vector<Group> groups;

  [[nodiscard]] int index_of(std::string_view name) const {
    for (int axis = 0; axis < std::ssize(axes); ++axis) {
      if (axes[axis].name == name) return axis;
    }
    refuse("Mesh: ", describe(axes), " has no axis \"", name, "\"");
  }

  [[nodiscard]] Shape point_of(int device) const {
    Shape shape;
    for (const MeshAxis& axis : axes) shape.push_back(axis.size);
    return coordinates(shape, places[device]);
  }

  // The lowest host that lines along `axis` connect this one to, by union-find.
  [[nodiscard]] int leader_along(int axis) const {
    std::vector<int> parent(world.size());
    std::iota(parent.begin(), parent.end(), 0);
    const auto root = [&](int host) {
      while (parent[host] != host) host = parent[host];
      return host;
    };
    std::map<Shape, int> first_host_on_line;
    for (int device = 0; device < std::ssize(places); ++device) {
      const int host = device / devices_per_host;
      const Shape line = without_axis(point_of(device), axis);
      const int a = root(host);
      const int b = root(first_host_on_line.try_emplace(line, host).first->second);
      parent[std::max(a, b)] = std::min(a, b);
    }
    return root(world.rank());
  }
};

Mesh::Mesh(const Group& world, std::vector<MeshAxis> axes, const MeshOptions& options) {
  const std::int64_t devices = std::int64_t{world.size()} * options.devices_per_host;
  if (devices < 1 || devices > max_devices) {
    refuse("Mesh: devices_per_host = ", options.devices_per_host, " makes ", devices,
           " devices, but a mesh has 1 to ", max_devices);
  }
  Grid grid{.world = world,
            .axes = with_inferred_size(std::move(axes), devices),
            .devices_per_host = options.devices_per_host,
            .places = places_of_devices(options.device_order, devices)};

  std::string tag = text("Mesh ", describe(grid.axes));
  if (!std::is_sorted(grid.places.begin(), grid.places.end())) {
    tag += text(" in order ", Shape(options.device_order.begin(), options.device_order.end()));
  }
  barrier(world, {.tag = tag});

  const Shape point = grid.point_of(world.rank() * grid.devices_per_host);
  for (int axis = 0; axis < std::ssize(point); ++axis) {
    grid.groups.push_back(
        world.split(grid.leader_along(axis), static_cast<int>(point[axis]), grid.axes[axis].name));
  }
  grid_ = std::make_shared<const Grid>(std::move(grid));
}

const Group& Mesh::world() const {
  return grid_->world;
}

const Group& Mesh::group(std::string_view axis) const {
  return grid_->groups[grid_->index_of(axis)];
}

const std::vector<MeshAxis>& Mesh::axes() const {
  return grid_->axes;
}

int Mesh::size(std::string_view axis) const {
  return grid_->axes[grid_->index_of(axis)].size;
}

int Mesh::device_count() const {
  return static_cast<int>(grid_->places.size());
}

std::vector<int> Mesh::devices_of(int host) const {
  if (host < 0 || host >= world().size()) {
    refuse("Mesh: there is no host ", host, " among ", world().size());
  }
  std::vector<int> devices(grid_->devices_per_host);
  std::iota(devices.begin(), devices.end(), host * grid_->devices_per_host);
  return devices;
}

int Mesh::coordinate(int device, std::string_view axis) const {
  if (device < 0 || device >= device_count()) {
    refuse("Mesh: there is no device ", device, " among ", device_count());
  }
  return static_cast<int>(grid_->point_of(device)[grid_->index_of(axis)]);
}

bool operator==(const Mesh& a, const Mesh& b) {
  return a.axes() == b.axes() && a.grid_->places == b.grid_->places &&
         a.world().members() == b.world().members();
}

std::string to_string(const Mesh& mesh) {
  return describe(mesh.axes());
}

}  // namespace goldshard
