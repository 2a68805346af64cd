#include "objects.h"

#include <unwind.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>

namespace emulation {
namespace {

thread_local std::vector<Object*> autoreleased;
thread_local int open_pools = 0;

std::set<const void*>& classes() {
  static auto* all = new std::set<const void*>;  // the host's threads may run during exit
  return *all;
}

struct Error : Object {
  explicit Error(std::string description) : text(std::move(description)) {}
  Object* description() const { return autorelease(new String(text)); }
  Method find(std::string_view selector) const override {
    return selector == "localizedDescription" ? method<&Error::description>() : nullptr;
  }
  std::string text;
};

bool responds(Object* self, const Selector* /*selector*/, const Selector* asked) {
  return self->find(asked->name) != nullptr;
}

int64_t nothing() { return 0; }

}  // namespace

void violation(const char* what, const char* detail) {
  std::fprintf(stderr, "Metal violation: %s%s\n", what, detail);
  std::_Exit(70);
}

Object* retain(Object* object) {
  if (object != nullptr) ++object->references;
  return object;
}

void release(Object* object) {
  if (object != nullptr && --object->references == 0) delete object;
}

// Python's threads have no pool of their own, so the object would leak.
Object* autorelease(Object* object) {
  if (object == nullptr) return nullptr;
  if (open_pools == 0) violation("an object was autoreleased outside a pool");
  autoreleased.push_back(object);
  return object;
}

void register_class(const Class* symbol) noexcept { classes().insert(symbol); }

Method Array::find(std::string_view selector) const {
  static const Methods methods = {{"firstObject", method<&Array::first>()}};
  return find_in(methods, selector);
}

Object* make_error(std::string description) {
  return value("silent_errors") != 0 ? nullptr : autorelease(new Error(std::move(description)));
}

}  // namespace emulation

using namespace emulation;

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the lambda is not called here
EMULATED_CLASS(NSString, "stringWithUTF8String:", [](void*, void*, const char* text) {
  return autorelease(new String(text));
})

// NOLINTBEGIN(bugprone-reserved-identifier): the compiler chooses these names
extern "C" {

int64_t* emulation_value(const char* name) {
  static auto* values = new std::map<std::string, int64_t, std::less<>>;  // outlives every object
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (const auto found = values->find(name); found != values->end()) return &found->second;
  const char* first = std::getenv((std::string("KAPITSA_EMULATION_") + name).c_str());
  return &((*values)[name] = first != nullptr ? std::strtoll(first, nullptr, 10) : 0);
}

Method objc_msg_lookup(void* receiver, const Selector* selector) {
  if (receiver == nullptr) return reinterpret_cast<Method>(&nothing);
  const std::string_view name = selector->name;
  Method found = nullptr;
  if (classes().contains(receiver)) {
    const auto* symbol = static_cast<const Class*>(receiver);
    if (symbol->selector == name) found = symbol->method;
  } else if (name == "respondsToSelector:") {
    found = reinterpret_cast<Method>(&responds);
  } else {
    found = static_cast<Object*>(receiver)->find(name);
  }
  if (found == nullptr) violation("unrecognized selector ", selector->name);
  return found;
}

Object* objc_retain(Object* object) { return retain(object); }
void objc_release(Object* object) { release(object); }
Object* objc_autorelease(Object* object) { return autorelease(object); }
Object* objc_retainAutorelease(Object* object) { return autorelease(retain(object)); }
Object* objc_retainAutoreleasedReturnValue(Object* object) { return retain(object); }
Object* objc_autoreleaseReturnValue(Object* object) { return autorelease(object); }
Object* objc_retainAutoreleaseReturnValue(Object* object) { return autorelease(retain(object)); }
void objc_storeStrong(Object** place, Object* object) {
  release(std::exchange(*place, retain(object)));
}

size_t objc_autoreleasePoolPush() {
  ++open_pools;
  return autoreleased.size();
}

void objc_autoreleasePoolPop(size_t start) {
  for (; autoreleased.size() > start; autoreleased.pop_back()) release(autoreleased.back());
  --open_pools;
}

void __objc_exec_class(void* /*module*/) {}

_Unwind_Reason_Code __gxx_personality_v0(int, _Unwind_Action, uint64_t, _Unwind_Exception*,
                                         _Unwind_Context*);
_Unwind_Reason_Code __gnu_objc_personality_v0(int version, _Unwind_Action actions, uint64_t kind,
                                              _Unwind_Exception* thrown, _Unwind_Context* context) {
  return __gxx_personality_v0(version, actions, kind, thrown, context);
}
}
// NOLINTEND(bugprone-reserved-identifier)
