// Finds the functions of torch's stable C interface at run time. So nothing links to libtorch, and
// one build serves every version of it.
#pragma once

#include <nanobind/nanobind.h>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace attnmux {

// Null if the torch that is loaded lacks it.
template <class Function>
Function torch_function(const char* name) {
  const nanobind::module_ extension = nanobind::module_::import_("torch._C");
#ifdef _WIN32
  const HMODULE library = GetModuleHandleW(L"torch_cpu.dll");
  void* const address = library ? reinterpret_cast<void*>(GetProcAddress(library, name)) : nullptr;
#else
  // The search covers the libraries that the extension depends on, wherever those lie.
  const nanobind::bytes path(
      nanobind::module_::import_("os").attr("fsencode")(extension.attr("__file__")));
  void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  void* const address = library ? dlsym(library, name) : nullptr;
#endif
  return reinterpret_cast<Function>(address);
}

}  // namespace attnmux
