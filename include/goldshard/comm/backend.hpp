#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/comm/reduce_op.hpp>
#include <goldshard/core/buffer.hpp>
#include <goldshard/core/dtype.hpp>
#include <goldshard/core/error.hpp>

// What carries bytes between ranks. Groups, collectives and the checks for mismatched calls are
// built above it, once. Every rank number in this file is a rank of the whole world.
namespace goldshard {

/// Bytes for, or from, one peer. A backend looks into neither part, and either may be empty.
struct Message {
  int peer = 0;
  std::string header = {};
  Buffer payload = {};
};

/// Why a world has stopped.
struct Failure {
  int rank = 0;
  std::string message = {};
  /// The cause was an InputError, which is how other processes will report it.
  bool bad_input = false;
};

/// A reduction by the vendor's own library. All members have been checked to pass the same.
struct VendorCall {
  enum class Kind { all_reduce, reduce, reduce_scatter };

  Kind kind = Kind::all_reduce;
  std::vector<int> members = {};
  DType dtype = DType::f32;
  ReduceOp op = ReduceOp::sum;
  /// The index into `members` of the rank that gets the result of a `reduce`.
  int root = 0;
};

/// Says which call a rank is in, for error messages. Any thread may ask while that call lasts.
using DescribeCall = std::function<std::string()>;

/// One rank's connection to its world. It is used by one thread at a time.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Sends each message to its peer, and replaces it with that peer's message for this rank: the
  /// k-th exchange of rank a that names b meets the k-th of b that names a. Peers are distinct, and
  /// never this rank. Throws CommError if the world has failed, if a peer has finished instead, or
  /// at the time-out; the world has then failed for good. With no messages it only looks for a
  /// failure.
  virtual void exchange(std::vector<Message>& messages, const DescribeCall& describe) = 0;

  /// Makes the world fail, unless it already has: exchanges throw `failure.message` on all ranks.
  virtual void abort(const Failure& failure) = 0;

  /// The last call, also after a failure. Returns the first failure that this rank knows of. Where
  /// ranks are in several processes it waits for the others, so that every process learns of one.
  virtual std::optional<Failure> finish() = 0;

  /// Optional. Returns nothing, without communicating, if the vendor lacks this dtype or op.
  virtual std::optional<Buffer> vendor_reduce(const VendorCall& /*call*/, const Buffer& /*input*/,
                                              const DescribeCall& /*describe*/) {
    return std::nullopt;
  }
};

struct WorldOptions {
  int size = 1;
  /// How long a rank waits in one exchange.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
};

/// The backends of the ranks that live in this process, in rank order.
using Backends = std::vector<std::unique_ptr<Backend>>;

/// Makes a world. Throws InputError if it cannot have that size here.
using Connect = std::function<Backends(const WorldOptions&)>;

/// A world of up to 1024 ranks in this process. Payloads are shared, not copied, and ranks that
/// wait for each other in a cycle are found at once.
[[nodiscard]] Backends connect_threads(const WorldOptions& options);

}  // namespace goldshard
