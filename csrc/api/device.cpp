#include "api/device.h"

#include <sys/utsname.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "backend/metal/metal_backend.h"
#include "base/check.h"

namespace kapitsa::api {
namespace {

constexpr std::string_view kPassed = "passed";
constexpr std::string_view kFault = "the kernel ";  // how the self-test starts each finding

// What a verdict holds for. The system compiles the shaders, so its version counts too.
std::string conditions(const Backend& gpu) {
  utsname system = {};
  ::uname(&system);
  return gpu.name() + " " + metal::shader_digest() + " " + system.version;
}

std::optional<std::string> known_fault(Backend& gpu, const std::string& verdict_file) {
  if (verdict_file.empty()) {
    static const std::optional<std::string> fault = metal::self_test(gpu);
    return fault;
  }
  std::ifstream file(verdict_file);
  if (std::string line; std::getline(file, line) && line == conditions(gpu)) {
    std::getline(file, line);
    if (line == kPassed) return std::nullopt;
    if (line.starts_with(kFault)) return line + " (delete " + verdict_file + " to test it again)";
  }
  return test_metal(gpu, verdict_file);
}

}  // namespace

std::optional<std::string> test_metal(Backend& gpu, const std::string& verdict_file) {
  std::optional<std::string> fault = metal::self_test(gpu);
  std::error_code unwritable;  // then the next run tests again
  std::filesystem::create_directories(std::filesystem::path(verdict_file).parent_path(),
                                      unwritable);
  std::ofstream(verdict_file) << conditions(gpu) << '\n' << fault.value_or(std::string(kPassed));
  return fault;
}

Device::Device(std::string name, int threads, const std::string& verdict_file)
    : name_(std::move(name)), threads_(threads) {
  require(name_ == "auto" || name_ == "cpu" || name_ == "metal",
          "device must be 'auto', 'cpu' or 'metal', not '", name_, "'");
  require(threads >= 0 && threads <= cpu::kMaxThreads,
          "threads must be from 0 (the usable cores) to ", cpu::kMaxThreads, ", not ", threads);
  if (name_ == "metal" || (name_ == "auto" && metal::present())) {
    try {
      backend_ = metal::make_backend(threads);
      refusal_ = known_fault(*backend_, verdict_file);
    } catch (const Error& error) {
      refusal_ = error.what();
    }
    if (!refusal_) return;
    require(name_ == "auto", "device 'metal' is not available: ", *refusal_);
  }
  open_cpu();
}

bool Device::fall_back() {
  if (name_ == "auto") open_cpu();
  return name_ == "auto";
}

void Device::open_cpu() {
  const char* isa = std::getenv("KAPITSA_ISA");
  backend_ = cpu::make_backend(threads_, isa != nullptr ? isa : "");
}

}  // namespace kapitsa::api
