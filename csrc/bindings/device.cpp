#include <string>
#include <tuple>
#include <vector>

#include "api/device.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/metal/metal_backend.h"
#include "base/limits.h"
#include "bindings/bindings.h"

namespace kapitsa::bindings {
namespace {

// Python handles Ctrl-C in the call.
api::TaskProgress task_progress(py::object show) {
  return [held = share(std::move(show))](const std::string& task, double done) {
    const WithGil gil;
    (*held)(task, done);
  };
}

}  // namespace

void bind_device(py::module_& module) {
  py::class_<cpu::RecordedJob>(module, "RecordedJob")
      .def_readonly("serial_ms", &cpu::RecordedJob::serial_ms)
      .def_readonly("threads", &cpu::RecordedJob::threads)
      .def_readonly("weight_bytes", &cpu::RecordedJob::weight_bytes)
      .def_readonly("input_bytes", &cpu::RecordedJob::input_bytes)
      .def_readonly("prologue", &cpu::RecordedJob::prologue)
      .def_readonly("task_ms", &cpu::RecordedJob::task_ms);
  using cpu::ThreadTuner;
  py::class_<ThreadTuner>(module, "Threads")
      .def_property_readonly("most",
                             [](const ThreadTuner& tuner) { return tuner.pool().threads(); })
      .def_property_readonly("nodes",
                             [](const ThreadTuner& tuner) { return tuner.pool().node_count(); })
      .def_property_readonly("learned",
                             [](const ThreadTuner& tuner) {
                               return std::tuple(tuner.best(Phase::kPrompt),
                                                 tuner.best(Phase::kVerify),
                                                 tuner.best(Phase::kDraft));
                             })
      .def("pin", &ThreadTuner::pin)
      .def("start_recording", [](const ThreadTuner& tuner) { tuner.pool().start_recording(); })
      .def("stop_recording",
           [](const ThreadTuner& tuner) { return tuner.pool().stop_recording(); });
  py::classh<Backend>(module, "Backend")
      .def_property_readonly("name", &Backend::name)
      .def_property_readonly("threads", &cpu::tuner_of);
  py::class_<api::Device>(module, "Device")
      .def(py::init([](const std::string& name, int threads, const std::string& notes_folder,
                       py::object show) {
        const api::TaskProgress progress = task_progress(std::move(show));
        const WithoutGil released;
        return api::Device(name, threads, notes_folder, progress);
      }))
      .def_property_readonly("backend", &api::Device::backend)
      .def_property_readonly("reason",  // as bytes, since it may hold a path
                             [](const api::Device& device) { return py::bytes(device.reason()); })
      .def_property_readonly("passed_over_gpu", &api::Device::passed_over_gpu)
      .def(
          "take_cpu_if_faster",
          [](api::Device& device, const NativeFile& file, int64_t memory, const py::object& clock) {
            const WithoutGil released;
            const auto read_clock = [&] {
              const WithGil gil;
              return clock().cast<double>();
            };
            return device.take_cpu_if_faster(file, memory, read_clock, signal_poller());
          })
      .def("fall_back", &api::Device::fall_back);
  module.def("cpu_backend",
             [](int threads, std::string_view isa) { return cpu::make_backend(threads, isa); });
  module.def("usable_cores", [](const std::string& root) { return usable_cores(root); });
  module.def("usable_memory", [](const std::string& root) { return usable_memory(root); });
  module.def("check_fits", check_fits);
  module.def("format_size", format_size);
  module.def("cpu_isas", [] {
    std::vector<std::string_view> names;
    for (const cpu::Isa& isa : cpu::available_isas()) names.push_back(isa.name);
    return names;
  });

  module.def("metal_present", &metal::present);
  module.def("metal_failed", &metal::failed);
  module.def("test_metal", [](const std::string& notes_folder, py::object show) {
    const api::TaskProgress progress = task_progress(std::move(show));
    const WithoutGil released;
    return api::test_metal(notes_folder, progress);
  });
}

}  // namespace kapitsa::bindings
