#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "api/device_notes.h"
#include "backend/backend.h"
#include "base/clock.h"
#include "model/native_file.h"

namespace kapitsa::api {

// Hears what takes a while, and the share of it that is done, from 0 to 1. It may throw to abandon
// that.
using TaskProgress = std::function<void(const std::string& task, double share)>;

// Chooses the backend for "auto", "cpu" or "metal". Metal must first pass the common part of its
// self-test. Each other part runs when a model first needs it, and a fault there throws Unfit.
class Device {
 public:
  // With 0 `threads` it takes the usable cores. `notes_folder` is as in DeviceNotes.
  Device(std::string name, int threads, const std::string& notes_folder = "",
         TaskProgress progress = {});

  const std::shared_ptr<Backend>& backend() const { return backend_; }

  // Why it has that backend, in words that follow "because".
  const std::string& reason() const { return reason_; }

  // Whether "auto" took the CPU although there is a GPU, which a user should be told.
  bool passed_over_gpu() const { return passed_over_gpu_; }

  // Moves "auto" from Metal to the CPU if that runs this model clearly faster, and returns whether
  // it did. The first outcome is noted and stands, since it decides the logits' last bits. A model
  // of over half the `memory` stays on Metal untimed. `poll` is as in load_model.
  bool take_cpu_if_faster(const NativeFile& file, int64_t memory, const Clock& clock = steady_ms,
                          const std::function<void()>& poll = {});

  // For a model that the GPU cannot run: moves to the CPU, unless Metal was asked for by name.
  bool fall_back(const std::string& cause);

 private:
  void open_metal(const std::string& notes_folder);
  void pass_over_gpu(std::string reason);
  std::shared_ptr<Backend> make_cpu() const;

  std::string name_;
  int threads_;
  TaskProgress progress_;
  std::shared_ptr<Backend> backend_;
  std::optional<DeviceNotes> notes_;  // while the backend is Metal
  std::string reason_ = "it was asked for";
  bool passed_over_gpu_ = false;
};

// Runs all of Metal's self-test anew, and gives its faults if there are any.
std::optional<std::string> test_metal(const std::string& notes_folder,
                                      const TaskProgress& progress = {});

// Stands for all that a file holds.
uint64_t contents_digest(const NativeFile& file);

}  // namespace kapitsa::api
