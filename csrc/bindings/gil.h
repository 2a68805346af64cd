// Letting go of the GIL, and taking it back.
//
// When the program ends, Python before 3.14 stops a daemon thread where it next asks for the GIL,
// by unwinding its stack. Through a destructor, as in pybind11's guards, that aborts the process.
// Here such a thread sleeps until the process is gone, as it does from 3.14 on.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace kapitsa::bindings {

// Not inlined, because a caller that cannot throw would have no clean-up to run.
template <typename Take>
[[gnu::noinline]] void take_gil_or_sleep(Take take) {
  struct Sleeper {
    bool unwinding = true;
    ~Sleeper() {
      while (unwinding) ::pause();
    }
  } sleeper;
  take();
  sleeper.unwinding = false;
}

class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    take_gil_or_sleep([this] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* thread_;
};

class WithGil {
 public:
  WithGil() {
    take_gil_or_sleep([this] { before_ = PyGILState_Ensure(); });
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(before_); }

 private:
  PyGILState_STATE before_ = PyGILState_UNLOCKED;
};

using ReleaseGil = pybind11::call_guard<WithoutGil>;

}  // namespace kapitsa::bindings
