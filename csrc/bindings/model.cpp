#include <pybind11/numpy.h>

#include <string>
#include <vector>

#include "base/clock.h"
#include "bindings/bindings.h"
#include "draft/block/block_model.h"
#include "draft/mtp_drafter.h"
#include "model/builder.h"
#include "model/native_writer.h"

namespace kapitsa::bindings {
namespace {

using Bytes = py::array_t<uint8_t, py::array::c_style>;

std::span<const uint8_t> span_of(const Bytes& bytes) {
  return {bytes.data(), static_cast<size_t>(bytes.size())};
}

int64_t stored_weight_bytes(const NativeFile& file) {
  int64_t bytes = 0;
  for (const auto& [name, entry] : file.entries()) {
    if (entry.shape.type != DType::kBytes) bytes += entry.shape.bytes();
  }
  return bytes;
}

void bind_files(py::module_& module) {
  py::class_<NativeWriter>(module, "NativeWriter")
      .def(py::init<std::string>())
      .def("add_bytes", &NativeWriter::add_bytes)
      .def("add_vocabulary",
           [](NativeWriter& writer, const std::vector<std::string>& tokens) {
             writer.add_bytes("vocabulary", Vocabulary::store(tokens));
           })
      .def("add_tensor",
           [](NativeWriter& writer, std::string name, std::string_view type, int rows, int cols) {
             return writer.add_tensor(std::move(name), {dtype_from_name(type), rows, cols});
           })
      .def("write_rows",
           [](NativeWriter& writer, int tensor, int first_row, std::string_view type,
              const Bytes& rows) {
             const WithoutGil released;
             writer.write_rows(tensor, first_row, dtype_from_name(type),
                               std::as_bytes(span_of(rows)));
           })
      .def("write_codes",
           [](NativeWriter& writer, int tensor, int first_row, const Bytes& codes,
              const Bytes& records) {
             const WithoutGil released;
             writer.write_codes(tensor, first_row, span_of(codes), std::as_bytes(span_of(records)));
           })
      .def("finish", &NativeWriter::finish, ReleaseGil());

  py::class_<NativeFile>(module, "NativeFile")
      .def(py::init<std::string>())
      .def_property_readonly("weight_bytes", stored_weight_bytes)
      .def("has", &NativeFile::has)
      .def("read", [](const NativeFile& file, std::string_view name) {
        return py::bytes(file.read(name));
      });
}

// Lets Ctrl-C through during a load, taking the GIL only a few times a second.
std::function<void()> signal_poller() {
  return [due = steady_ms()]() mutable {
    if (steady_ms() < due) return;
    due = steady_ms() + 100;
    const WithGil gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
}

template <typename Weights, auto Load>
void bind_trained_drafter(py::module_& module, const char* type, const char* loader) {
  const py::classh<Weights> weights(module, type);
  module.def(
      loader,
      [](const NativeFile& file, std::shared_ptr<const Model> target, Backend& backend) {
        return Load(file, std::move(target), backend, signal_poller());
      },
      ReleaseGil());
}

}  // namespace

void bind_model(py::module_& module) {
  bind_files(module);
  py::classh<Model>(module, "Model")
      .def_property_readonly("vocabulary", [](const Model& model) { return model.spec.vocabulary; })
      .def_property_readonly("context", [](const Model& model) { return model.spec.context; })
      .def_readonly("weight_bytes", &Model::weight_bytes)
      .def("token_bytes",
           [](const Model& model, Token token) { return py::bytes(model.vocabulary[token]); })
      .def("kv_bytes_per_token", [](const Model& model, const Backend& backend) {
        return backend.kv_block_bytes(model.kv_shape) / kBlockTokens;
      });
  bind_trained_drafter<BlockModel, load_block_model>(module, "BlockModel", "load_block_model");
  bind_trained_drafter<MtpHead, load_mtp_head>(module, "MtpHead", "load_mtp_head");
  module.def("has_mtp_head", has_mtp_head);
  module.def("tensor_bytes", [](std::string_view type, int rows, int cols) {
    return MatrixShape{dtype_from_name(type), rows, cols}.bytes();
  });
  module.def("check_spec", [](std::string_view text) { Spec::parse(text); });
  module.def(
      "load_model",
      [](const NativeFile& file, Backend& backend) {
        return load_model(file, backend, signal_poller());
      },
      ReleaseGil());
}

}  // namespace kapitsa::bindings
