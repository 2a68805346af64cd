#include "backend/metal/metal_backend.h"
#include "bindings/bindings.h"

namespace kapitsa::bindings {

void bind_device(py::module_& module) {
  module.def("metal_present", &metal::present);
  module.def(
      "metal_backend", [](int host_threads) { return metal::make_backend(host_threads); },
      ReleaseGil());
  module.def("metal_failed", &metal::failed);
  module.def("metal_shader_digest", &metal::shader_digest);
  module.def("metal_self_test", &metal::self_test, ReleaseGil());
}

}  // namespace kapitsa::bindings
