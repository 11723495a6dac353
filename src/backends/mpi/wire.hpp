#pragma once

#include <mpi.h>

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include <goldshard/comm/backend.hpp>

namespace goldshard::mpi {

/// What travels between two processes: a message, or a notice about the world.
struct Frame {
  enum class Kind : std::int64_t { message, failed, finished, probe };

  Kind kind = Kind::message;
  /// Of a failure: its rank, and whether it was bad input. Of a probe: see `MpiBackend`.
  std::array<std::int64_t, 3> numbers = {};
  /// A notice has its text in the header.
  Message message = {};
};

/// Frames of any size between all processes, in order for each pair, and without ever blocking.
class Wire {
 public:
  explicit Wire(MPI_Comm comm, int size) : comm_(comm), incoming_(size) {}

  void send(const Frame& frame);
  [[nodiscard]] bool all_sent();

  /// A frame that has arrived in full, if there is one.
  [[nodiscard]] std::optional<Frame> receive();

 private:
  struct Sending {
    MPI_Request request;
    Buffer keep_alive;
  };
  struct Receiving {
    Frame frame;
    std::vector<MPI_Request> requests;
  };

  void start_sending(const Buffer& buffer, std::int64_t offset, std::int64_t count, int peer,
                     int tag);
  [[nodiscard]] Receiving open(const Buffer& first_part, int peer);
  [[nodiscard]] std::optional<Frame> take_complete();

  MPI_Comm comm_;
  std::vector<Sending> outgoing_;
  std::vector<std::deque<Receiving>> incoming_;  // For each peer.
  int incomplete_ = 0;
};

}  // namespace goldshard::mpi
