#include <exception>
#include <new>

#include "backend/cpu/cpu_backend.h"
#include "backend/metal/metal_backend.h"
#include "base/check.h"
#include "bindings/bindings.h"
#include "draft/drafter.h"
#include "engine/scheduler.h"
#include "kapitsa/error.h"

namespace {

// A message may quote a path or a name from a damaged file, so it need not be valid UTF-8.
void raise(const char* message, const char* kind = "KapitsaError") {
  namespace py = pybind11;
  const py::object text = py::bytes(message).attr("decode")("utf-8", "replace");
  py::set_error(py::module_::import("kapitsa._base.errors").attr(kind), text);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature
  pybind11::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const kapitsa::metal::Unfit& error) {
      raise(error.what(), "UnfitError");
    } catch (const kapitsa::Misfit& error) {
      raise(error.what(), "MisfitError");
    } catch (const kapitsa::Damaged& error) {
      raise(error.what(), "DamagedError");
    } catch (const kapitsa::Error& error) {
      raise(error.what());
    } catch (const std::bad_alloc&) {
      raise("out of memory");
    }
  });
  module.attr("VERSION") = KAPITSA_VERSION;
  module.attr("MOST_RUNNING") = kapitsa::kMostRunning;
  module.attr("MOST_TREE_ROWS") = kapitsa::kMaxTreeRows;
  module.attr("MOST_THREADS") = kapitsa::cpu::kMaxThreads;
  module.attr("MOST_LOGPROBS") = kapitsa::kMostLogprobs;
  module.attr("MOST_BIAS") = static_cast<int>(kapitsa::kMostBias);
  module.attr("LONGEST_CONTEXT") = kapitsa::kLongestContext;
  module.attr("SHORTEST_ROTATION") = kapitsa::kShortestRotation;
  module.attr("LONGEST_ROTATION") = kapitsa::kLongestRotation;
  kapitsa::bindings::bind_kflash(module);
  kapitsa::bindings::bind_device(module);
  kapitsa::bindings::bind_model(module);
  kapitsa::bindings::bind_engine(module);
}
