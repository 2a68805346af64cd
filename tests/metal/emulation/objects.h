// An Objective-C runtime just large enough for the host: counted references, autorelease pools, and
// methods found by name. Its objects are C++ objects.
#pragma once

#include <atomic>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "controls.h"

namespace emulation {

struct Selector {
  const char* name;
  const char* types;
};

using Method = void (*)();
using Methods = std::map<std::string_view, Method>;

class Object {
 public:
  Object() { ++value("live_objects"); }
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() { --value("live_objects"); }

  // Null if it has none of that name.
  virtual Method find(std::string_view /*selector*/) const { return nullptr; }

  std::atomic<int> references = 1;
};

Object* retain(Object* object);
void release(Object* object);
Object* autorelease(Object* object);

template <typename T>
class Strong {
 public:
  explicit Strong(T* object = nullptr) : object_(static_cast<T*>(retain(object))) {}
  Strong(const Strong& other) : Strong(other.object_) {}
  Strong& operator=(Strong other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Strong() { release(object_); }

  T* get() const { return object_; }
  T* operator->() const { return object_; }

 private:
  T* object_;
};

// Makes a member function into the implementation of a message.
template <auto Member>
struct Bind;

template <typename Result, typename Self, typename... Arguments,
          Result (Self::*Member)(Arguments...)>
struct Bind<Member> {
  static Result call(Object* self, const Selector* /*selector*/, Arguments... arguments) {
    return (static_cast<Self*>(self)->*Member)(arguments...);
  }
};

template <typename Result, typename Self, typename... Arguments,
          Result (Self::*Member)(Arguments...) const>
struct Bind<Member> {
  static Result call(Object* self, const Selector* /*selector*/, Arguments... arguments) {
    return (static_cast<const Self*>(self)->*Member)(arguments...);
  }
};

template <auto Member>
Method method() {
  return reinterpret_cast<Method>(&Bind<Member>::call);
}

inline Method find_in(const Methods& methods, std::string_view selector) {
  const auto found = methods.find(selector);
  return found != methods.end() ? found->second : nullptr;
}

// The symbol of a class, which is also the receiver of its class methods.
struct Class {
  std::string_view selector;
  Method method;
};

void register_class(const Class* symbol) noexcept;

struct String : Object {
  explicit String(std::string characters) : text(std::move(characters)) {}
  const char* characters() const { return text.c_str(); }
  Method find(std::string_view selector) const override {
    return selector == "UTF8String" ? method<&String::characters>() : nullptr;
  }
  std::string text;
};

struct Array : Object {
  Object* first() const { return elements.empty() ? nullptr : elements[0].get(); }
  Method find(std::string_view selector) const override;
  std::vector<Strong<Object>> elements;
};

// Autoreleased, or nil under silent_errors.
Object* make_error(std::string description);

}  // namespace emulation

#define EMULATED_CLASS(name, selector, function)                                            \
  extern "C" {                                                                              \
  emulation::Class _OBJC_CLASS_##name = {selector,                                          \
                                         reinterpret_cast<emulation::Method>(+(function))}; \
  long __objc_class_name_##name = (emulation::register_class(&_OBJC_CLASS_##name), 0);      \
  }
