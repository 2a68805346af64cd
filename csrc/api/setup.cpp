#include "api/setup.h"

#include <cstdlib>
#include <optional>
#include <string>

#include "backend/cpu/cpu_backend.h"
#include "backend/metal/metal_backend.h"
#include "base/bytes.h"
#include "base/check.h"
#include "draft/block/block_drafter.h"
#include "draft/context_drafter.h"
#include "draft/model_drafter.h"
#include "draft/mtp_drafter.h"
#include "model/builder.h"

namespace kapitsa::api {
namespace {

constexpr bool kFrequentOnly = true;

// The library writes no files, so the verdict is kept only for the life of the process.
std::shared_ptr<Backend> tested_metal(int threads) {
  std::shared_ptr<Backend> backend = metal::make_backend(threads);
  static const std::optional<std::string> fault = metal::self_test(*backend);
  if (fault) fail(*fault);
  return backend;
}

std::shared_ptr<Drafter> load_drafter(const std::string& path,
                                      const std::shared_ptr<const Model>& target,
                                      const std::shared_ptr<Backend>& backend) {
  try {
    const NativeFile file(path);
    if (file.has(kDrafterEntry)) {
      return make_block_drafter(load_block_model(file, target, *backend), backend, kFrequentOnly);
    }
    return make_model_drafter(*target, load_model(file, *backend), backend, kFrequentOnly);
  } catch (const metal::Unfit& error) {
    throw metal::Unfit(path + " cannot draft: " + error.what());
  } catch (const Error& error) {
    fail(path, " cannot draft: ", error.what());
  }
}

}  // namespace

std::shared_ptr<Backend> open_backend(const LoadOptions& options) {
  const std::string& device = options.device;
  require(device == "auto" || device == "cpu" || device == "metal",
          "device must be 'auto', 'cpu' or 'metal', not '", device, "'");
  require(options.threads >= 0 && options.threads <= cpu::kMaxThreads,
          "threads must be from 0 (the usable cores) to ", cpu::kMaxThreads, ", not ",
          options.threads);
  if (device == "metal" || (device == "auto" && metal::present())) {
    try {
      return tested_metal(options.threads);
    } catch (const Error& error) {
      require(device == "auto", "device 'metal' is not available: ", error.what());
    }
  }
  const char* isa = std::getenv("KAPITSA_ISA");
  return cpu::make_backend(options.threads, isa != nullptr ? isa : "");
}

std::vector<std::shared_ptr<Drafter>> load_drafters(const LoadOptions& options,
                                                    const NativeFile& target_file,
                                                    const std::shared_ptr<const Model>& target,
                                                    const std::shared_ptr<Backend>& backend) {
  std::vector<std::shared_ptr<Drafter>> drafters;
  if (options.context_drafter) drafters.push_back(make_context_drafter());
  for (const std::string& path : options.drafters) {
    drafters.push_back(load_drafter(path, target, backend));
  }
  if (options.mtp_head && options.drafters.empty() && has_mtp_head(target_file)) {
    drafters.push_back(
        make_mtp_drafter(load_mtp_head(target_file, target, *backend), backend, kFrequentOnly));
  }
  return drafters;
}

std::vector<Token> read_end_tokens(const NativeFile& file) {
  const std::string stored = file.has("end_tokens") ? file.read("end_tokens") : "";
  std::vector<Token> tokens;
  for (ByteReader in(stored); !in.done();) tokens.push_back(in.get<Token>());
  return tokens;
}

}  // namespace kapitsa::api
