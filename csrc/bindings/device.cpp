#include <string>
#include <vector>

#include "backend/cpu/cores.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/metal/metal_backend.h"
#include "bindings/bindings.h"

namespace kapitsa::bindings {

void bind_device(py::module_& module) {
  py::classh<Backend>(module, "Backend")
      .def_property_readonly("name", &Backend::name)
      .def_property_readonly("memory_share", &Backend::memory_share);
  module.def("cpu_backend", &cpu::make_backend);
  module.def("usable_cores", [](const std::string& root) { return cpu::usable_cores(root); });
  module.def("cpu_isas", [] {
    std::vector<std::string_view> names;
    for (const cpu::Isa& isa : cpu::available_isas()) names.push_back(isa.name);
    return names;
  });

  module.def("metal_present", &metal::present);
  module.def(
      "metal_backend", [](int host_threads) { return metal::make_backend(host_threads); },
      ReleaseGil());
  module.def("metal_failed", &metal::failed);
  module.def("metal_shader_digest", &metal::shader_digest);
  module.def("metal_self_test", &metal::self_test, ReleaseGil());
}

}  // namespace kapitsa::bindings
