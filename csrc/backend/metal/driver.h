// All that the host asks of Metal itself. driver.mm has it for a Mac, and tests/gpu for a test rig.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "backend/metal/shaders.h"
#include "base/file.h"
#include "metal/arguments.h"

namespace kapitsa::metal {

struct Library;
struct Kernel;
struct BufferObject;

struct Memory {
  std::shared_ptr<BufferObject> object = nullptr;  // null if the GPU gave none
  std::byte* host = nullptr;
  uint64_t address = 0;  // on the GPU
};

// In threadgroups.
struct Grid {
  int64_t x = 1;
  int64_t y = 1;
  int64_t z = 1;
  int simdgroups = shader::kSimdgroups;
};

// Any thread may call it. It must outlive all that it makes.
class Driver {
 public:
  Driver();  // throws if there is no GPU, or an unsupported one
  ~Driver();

  std::string name() const;
  size_t memory_share() const;  // what the system lets the GPU use
  size_t longest_buffer() const;

  // On failure these two give null, and set `problem` to one line.
  std::shared_ptr<Library> compile(const Shader& shader, std::string& problem);
  std::shared_ptr<Kernel> build(const Library& library, const char* name, std::string& problem);

  Memory allocate(size_t bytes);         // zeroed
  Memory share(const Mapping& mapping);  // read-only; the pages must outlive it

 private:
  friend class Queue;
  struct State;
  std::unique_ptr<State> state_;
};

// Command buffers, which run in order. Within one, only a barrier orders dispatches.
class Queue {
 public:
  struct Outcome {
    double gpu_ms = 0;
    std::string failure;  // empty if all went well
  };

  explicit Queue(Driver& driver);
  ~Queue();

  // Starts a command buffer, for the next four to use. Returns whether there was one to be had.
  bool open();
  void declare(const BufferObject& buffer, bool writable);
  void dispatch(const Kernel& kernel, std::span<const std::byte> arguments, Grid grid);
  void barrier();
  void commit();

  // For all that was committed since the last wait.
  Outcome wait();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kapitsa::metal
