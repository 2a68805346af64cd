#include "api/device.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "backend/metal/metal_backend.h"
#include "base/check.h"
#include "base/mix.h"
#include "engine/scorer.h"
#include "model/builder.h"

namespace kapitsa::api {
namespace {

constexpr const char* kPassed = "passed";
constexpr std::string_view kFault = "the kernel ";  // how the self-test starts each finding

constexpr int kTimedRows = 8;  // a usual tree
constexpr int kTimedPasses = 5;
constexpr double kLongestTimingMs = 3000;
// One short timing is noisy, and leaves out prompts, where a GPU's arithmetic counts for more.
constexpr double kClearlyFaster = 1.3;

// An error such as a lack of memory may pass, so it is thrown and not noted.
std::optional<std::string> test_part(const std::string& part, const DeviceNotes& notes,
                                     const std::function<void(double)>& progress) {
  std::optional<std::string> fault = metal::self_test(part, progress);
  notes.write(part, fault.value_or(kPassed), /*replace=*/true);
  return fault;
}

void admit_part(const std::string& part, const DeviceNotes& notes, const TaskProgress& progress) {
  std::optional<std::string> fault = notes.find(part);
  if (fault == kPassed) return;
  if (fault && fault->starts_with(kFault)) {
    if (!notes.only_in_this_process(part)) *fault += " (delete " + notes.file() + " to test again)";
  } else {
    try {
      fault = test_part(part, notes, [&](double share) {
        if (progress) progress("Compiling and testing Metal kernels: " + part, share);
      });
    } catch (const Error& error) {
      fault = error.what();
    }
  }
  if (fault) throw metal::Unfit(*fault);
}

// The best of a few, without any wait for other programs.
double time_of_a_pass(const std::shared_ptr<Model>& model, const std::shared_ptr<Backend>& backend,
                      const Clock& clock, const TaskProgress& progress) {
  Scorer scorer(model, backend);
  int read = 0;
  const auto pass = [&] {
    std::array<Token, kTimedRows> tokens = {};  // equal ones would choose the same experts
    for (Token& token : tokens) token = 37 * ++read % model->choosable_tokens();
    const double started = clock() - backend->queued_ms();
    scorer.read(tokens, kTimedRows);
    return clock() - backend->queued_ms() - started;
  };
  pass();  // compiles, and brings in pages
  const std::string task = "Timing the model on " + backend->name();
  double best = std::numeric_limits<double>::infinity();
  double total = 0;
  for (int done = 0; done < kTimedPasses && total < kLongestTimingMs; ++done) {
    if (progress) progress(task, static_cast<double>(done) / kTimedPasses);
    const double ms = pass();
    best = std::min(best, ms);
    total += ms;
  }
  if (progress) progress(task, 1);
  return best;
}

// Tells a choice that other processes will share from one that they will make anew.
std::string when_noted(const DeviceNotes& notes, const std::string& key) {
  if (!notes.only_in_this_process(key)) return "when the model was first loaded";
  const std::string when = "when this process first loaded the model";
  return notes.file().empty() ? when : when + " (" + notes.file() + " cannot be written)";
}

}  // namespace

uint64_t contents_digest(const NativeFile& file) {
  uint64_t digest = 0;
  for (const auto& [name, entry] : file.entries()) digest = mix(digest, entry.checksum);
  return digest;
}

std::optional<std::string> test_metal(const std::string& notes_folder,
                                      const TaskProgress& progress) {
  const std::shared_ptr<Backend> gpu = metal::make_backend(1);  // keeps what the parts compile
  const DeviceNotes notes(notes_folder, gpu->name());
  const std::vector<std::string> parts = metal::self_test_parts();
  std::optional<std::string> faults;
  for (int done = 0; done < count_of(parts); ++done) {
    std::optional<std::string> fault;
    try {
      fault = test_part(parts[done], notes, [&](double share) {
        if (progress) progress("Testing all Metal kernels", (done + share) / count_of(parts));
      });
    } catch (const Error& error) {
      fault = error.what();
    }
    if (fault && parts[done] == metal::kCommonPart) return fault;  // the others build on it
    if (fault) faults = (faults ? *faults + "; " : "") + *fault;
  }
  return faults;
}

Device::Device(std::string name, int threads, const std::string& notes_folder,
               TaskProgress progress)
    : name_(std::move(name)), threads_(threads), progress_(std::move(progress)) {
  require(name_ == "auto" || name_ == "cpu" || name_ == "metal",
          "device must be 'auto', 'cpu' or 'metal', not '", name_, "'");
  require(threads >= 0 && threads <= cpu::kMaxThreads,
          "threads must be from 0 (the usable cores) to ", cpu::kMaxThreads, ", not ", threads);
  if (name_ == "cpu" || (name_ == "auto" && metal::find_gpu() == metal::Gpu::kNone)) {
    backend_ = make_cpu();
    if (name_ == "auto") reason_ = "there is no GPU that this build can use";
    return;
  }
  try {
    open_metal(notes_folder);
    if (name_ == "auto") reason_ = "it passed its self-test";
  } catch (const Error& error) {
    require(name_ == "auto", "device 'metal' is not available: ", error.what());
    pass_over_gpu(std::string("Metal cannot be used: ") + error.what());
  }
}

void Device::open_metal(const std::string& notes_folder) {
  // The notes need the GPU's name, and the real backend needs the notes.
  const std::shared_ptr<Backend> first = metal::make_backend(1, {.scratch_bytes = 1});
  const DeviceNotes notes(notes_folder, first->name());
  const auto admit = [notes, progress = progress_](const std::string& part) {
    admit_part(part, notes, progress);
  };
  admit(metal::kCommonPart);
  backend_ = metal::make_backend(threads_, {}, admit);
  notes_ = notes;
}

bool Device::take_cpu_if_faster(const NativeFile& file, int64_t memory, const Clock& clock,
                                const std::function<void()>& poll) {
  if (name_ != "auto" || !notes_) return false;
  const std::string key = "model " + std::to_string(contents_digest(file));
  std::optional<std::string> choice = notes_->find(key);
  if (!choice) {
    // The CPU's copy of the weights must fit beside the file's pages, which Metal shares.
    if (file.weight_bytes() > memory / 2) {
      reason_ = "the model is too large to be timed on the CPU as well";
      return false;
    }
    double gpu_ms = 0;
    std::shared_ptr<Model> model = load_model(file, *backend_, poll);
    try {
      gpu_ms = time_of_a_pass(model, backend_, clock, progress_);
    } catch (const Error& error) {
      throw metal::Unfit(error.what());
    }
    model.reset();
    const std::shared_ptr<Backend> cpu = make_cpu();
    const double cpu_ms = time_of_a_pass(load_model(file, *cpu, poll), cpu, clock, progress_);
    choice = notes_->write(key, kClearlyFaster * cpu_ms < gpu_ms ? "cpu" : "metal",
                           /*replace=*/false);
  }
  const std::string when = when_noted(*notes_, key);
  if (choice != "cpu") {
    reason_ = "the CPU was not clearly faster " + when;
    return false;
  }
  pass_over_gpu("it was clearly faster than Metal " + when +
                "; set device to metal to use the GPU");
  return true;
}

bool Device::fall_back(const std::string& cause) {
  if (name_ != "auto") return false;
  pass_over_gpu("Metal cannot run the model: " + cause);
  return true;
}

void Device::pass_over_gpu(std::string reason) {
  backend_ = make_cpu();
  notes_.reset();
  reason_ = std::move(reason);
  passed_over_gpu_ = true;
}

std::shared_ptr<Backend> Device::make_cpu() const {
  const char* isa = std::getenv("KAPITSA_ISA");
  return cpu::make_backend(threads_, isa != nullptr ? isa : "");
}

}  // namespace kapitsa::api
