// The private module kapitsa._core: conversion and the GIL, and nothing else. The classes in the
// Python package check argument types and carry the documentation.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <memory>

#include "base/clock.h"
#include "bindings/gil.h"
#include "draft/drafter.h"
#include "engine/constraint.h"

namespace kapitsa::bindings {

namespace py = pybind11;

void bind_kflash(py::module_& module);
void bind_device(py::module_& module);
void bind_model(py::module_& module);
void bind_engine(py::module_& module);

// `open_session()` makes an object with the methods extend, propose and commit; see drafter.py.
std::shared_ptr<Drafter> make_python_drafter(py::object open_session, int vocabulary);

// `object.mask()` gives None or the words as bytes, and `object.advance(token)` takes a token.
// It may have `look_ahead(paths)`, which gives a list.
std::shared_ptr<Constraint> make_python_constraint(py::object object);

// A reference that may be dropped by a thread that does not hold the GIL.
inline std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            const WithGil gil;
            delete held;
          }};
}

// Lets Ctrl-C through during a load, taking the GIL only a few times a second.
inline std::function<void()> signal_poller() {
  return [due = steady_ms()]() mutable {
    if (steady_ms() < due) return;
    due = steady_ms() + 100;
    const WithGil gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
}

}  // namespace kapitsa::bindings
