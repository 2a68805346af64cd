#include <pybind11/numpy.h>

#include <map>
#include <string>
#include <vector>

#include "bindings/bindings.h"
#include "draft/mtp_drafter.h"
#include "model/calibration/sensitivity.h"
#include "model/native_writer.h"

namespace kapitsa::bindings {
namespace {

using Bytes = py::array_t<uint8_t, py::array::c_style>;

std::span<const uint8_t> span_of(const Bytes& bytes) {
  return {bytes.data(), static_cast<size_t>(bytes.size())};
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
      .def_property_readonly("weight_bytes", &NativeFile::weight_bytes)
      .def("checksums",
           [](const NativeFile& file) {
             std::map<std::string, uint64_t> sums;
             for (const auto& [name, entry] : file.entries()) sums[name] = entry.checksum;
             return sums;
           })
      .def("has", &NativeFile::has)
      .def("read", [](const NativeFile& file, std::string_view name) {
        return py::bytes(file.read(name));
      });
}

// `read(first, count)` gives the rows' bytes, and `progress(share)` may raise.
void bind_calibration(py::module_& module) {
  using calibration::Job;
  using calibration::Original;
  py::class_<Original>(module, "Original")
      .def(py::init([](std::string name, std::string label, std::string_view type, int rows,
                       int cols, py::object read) {
        const MatrixShape shape = {dtype_from_name(type), rows, cols};
        return Original{
            std::move(name), std::move(label), shape,
            [shape, held = share(std::move(read))](int first, int count, std::byte* values) {
              const WithGil gil;
              const auto bytes = (*held)(first, count).cast<Bytes>();
              require(bytes.size() == count * shape.value_bytes_per_row(),
                      "the rows do not match their shape");
              std::ranges::copy(std::as_bytes(span_of(bytes)), values);
            }};
      }));
  py::class_<Job>(module, "CalibrationJob")
      .def(py::init([](std::vector<Original> originals, std::optional<Original> head,
                       std::vector<std::vector<Token>> texts, int threads, std::string isa,
                       py::object progress) {
        return Job{std::move(originals),
                   std::move(head),
                   std::move(texts),
                   threads,
                   std::move(isa),
                   [held = share(std::move(progress))](double done) {
                     const WithGil gil;
                     (*held)(done);
                   }};
      }));
  module.def("round_to_four_bits", calibration::round_to_four_bits, ReleaseGil());
  module.def(
      "widen_most_sensitive",
      [](NativeWriter& writer, const Job& job, const std::vector<std::vector<int>>& candidates,
         int64_t spare_bytes) {
        calibration::widen_most_sensitive(writer, job, candidates, spare_bytes);
      },
      ReleaseGil());
}

// For each type: its name, bits, span, and the type of an affine one's scale and bias.
py::list weight_types() {
  py::list types;
  for (int index = 1; index < kDTypeCount; ++index) {
    const auto type = static_cast<DType>(index);
    const Format format = format_of(type);
    const std::string affine =
        format.scaling == Scaling::kAffine ? dtype_name(format.float_type) : "";
    types.append(py::make_tuple(dtype_name(type), format.bits, format.span, affine));
  }
  return types;
}

}  // namespace

void bind_model(py::module_& module) {
  bind_files(module);
  bind_calibration(module);
  py::classh<Model>(module, "Model")
      .def_property_readonly("vocabulary", [](const Model& model) { return model.spec.vocabulary; })
      .def_property_readonly("context", [](const Model& model) { return model.spec.context; })
      .def_readonly("weight_bytes", &Model::weight_bytes)
      .def("token_bytes",
           [](const Model& model, Token token) { return py::bytes(model.vocabulary[token]); })
      .def("kv_bytes", [](const Model& model, const Backend& backend, int64_t tokens) {
        return kv_bytes(backend, model.kv_groups, tokens);
      });
  module.def("read_vocabulary", [](std::string_view stored) {
    const Vocabulary vocabulary(stored);
    py::list tokens(vocabulary.size());
    for (Token token = 0; token < vocabulary.size(); ++token) {
      tokens[token] = py::bytes(vocabulary[token]);
    }
    return tokens;
  });
  module.def("weight_types", weight_types);
  module.def("has_mtp_head", has_mtp_head);
  module.def("tensor_bytes", [](std::string_view type, int rows, int cols) {
    return MatrixShape{dtype_from_name(type), rows, cols}.bytes();
  });
  module.def("check_spec", [](std::string_view text) { Spec::parse(text); });
}

}  // namespace kapitsa::bindings
