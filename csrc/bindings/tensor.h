// A torch tensor as an argument: its address, shape and strides, read without linking to libtorch.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "../tensors.h"

namespace attnmux {

namespace nb = nanobind;

struct NoMemory : std::exception {};

template <std::size_t kDims>
struct Tensor {
  char* address;
  std::array<Index, kDims> shape, strides;  // Strides count elements, not bytes.

  bool empty() const { return std::find(shape.begin(), shape.end(), 0) != shape.end(); }
  char* data() const { return address || empty() ? address : throw NoMemory(); }

  bool contiguous() const {
    Index expected = 1;
    for (std::size_t i = kDims; i-- > 0; expected *= shape[i]) {
      if (shape[i] != 1 && strides[i] != expected) return empty();
    }
    return true;
  }

  // The range from its first byte to its last. torch has no negative strides.
  Range addresses(Index element_bytes) const {
    Index last = 0;
    for (std::size_t i = 0; i < kDims; ++i) last += (shape[i] - 1) * strides[i];
    const Index begin = Index(reinterpret_cast<std::uintptr_t>(address));
    return {begin, begin + (last + 1) * element_bytes};
  }
};

// DLPack's table of C functions, in its version 1. It describes a tensor ten times as fast as the
// tensor's Python methods do, which matters to a small call.
struct DLPackExchange {
  std::uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*describe)(void* tensor, nb::dlpack::dltensor* to);
};

class TorchTensors {
 public:
  static void find() {
    const nb::module_ torch = nb::module_::import_("torch");
    type_ = nb::object(torch.attr("Tensor")).release();
    empty_like_ = nb::object(torch.attr("empty_like")).release();
    num_threads_ = nb::object(torch.attr("get_num_threads")).release();
    is_neg_ = nb::object(type_.attr("is_neg")).release();
    requires_grad_ = PyUnicode_InternFromString("requires_grad");
    const nb::object capsule = nb::getattr(type_, "__dlpack_c_exchange_api__", nb::none());
    constexpr const char* kName = "dlpack_exchange_api";
    if (!PyCapsule_IsValid(capsule.ptr(), kName)) return;
    const auto* table =
        static_cast<const DLPackExchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (table->major == 1 && table->describe) exchange_ = table;
  }

  template <std::size_t kDims>
  static bool read(nb::handle object, Tensor<kDims>& to) noexcept {
    if (nb::dlpack::dtype dtype; describe(object, to, dtype)) return true;
    try {
      if (!nb::isinstance(object, type_) || !nb::try_cast(object.attr("shape"), to.shape))
        return false;
      to.address = nullptr;
      if (nb::cast<bool>(object.attr("is_cpu")) &&
          nb::try_cast(object.attr("stride")(), to.strides)) {
        to.address = reinterpret_cast<char*>(nb::cast<std::uintptr_t>(object.attr("data_ptr")()));
      }
    } catch (const std::exception&) {
      to.address = nullptr;
    }
    return true;
  }

  // Accepts only a CPU tensor of this dtype that has memory of its own. This runs no Python.
  template <std::size_t kDims>
  static bool read_typed(nb::handle object, Dtype wanted, Tensor<kDims>& to) {
    using Code = nb::dlpack::dtype_code;
    const Code code = wanted == Dtype::bfloat16 ? Code::Bfloat : Code::Float;
    const nb::dlpack::dtype expected{std::uint8_t(code), std::uint8_t(8 * element_bytes(wanted)),
                                     1};
    nb::dlpack::dtype dtype;
    return describe(object, to, dtype) && to.address && !to.empty() && dtype == expected;
  }

  static bool needs_no_gradient(nb::handle tensor) {
    return nb::getattr(tensor, requires_grad_).is(Py_False);
  }

  // A lazily negated tensor's memory does not hold its values.
  static bool is_ordinary(nb::handle tensor) {
    return needs_no_gradient(tensor) && is_neg_(tensor).is(Py_False);
  }

  static nb::object empty_like(nb::handle tensor) { return empty_like_(tensor); }
  static int num_threads() { return nb::cast<int>(num_threads_()); }

 private:
  template <std::size_t kDims>
  static bool describe(nb::handle object, Tensor<kDims>& to, nb::dlpack::dtype& dtype) noexcept {
    // A subclass may have its own idea of its memory.
    if (!exchange_ || !object.type().is(type_)) return false;
    nb::dlpack::dltensor found;
    if (exchange_->describe(object.ptr(), &found) != 0 || found.ndim != kDims || !found.strides ||
        found.device.device_type != nb::device::cpu::value) {
      PyErr_Clear();
      return false;
    }
    to.address = found.data ? static_cast<char*>(found.data) + found.byte_offset : nullptr;
    std::copy_n(found.shape, kDims, to.shape.begin());
    std::copy_n(found.strides, kDims, to.strides.begin());
    dtype = found.dtype;
    return true;
  }

  static inline nb::handle type_, empty_like_, num_threads_, is_neg_, requires_grad_;
  static inline const DLPackExchange* exchange_ = nullptr;
};

}  // namespace attnmux

template <std::size_t kDims>
struct nanobind::detail::type_caster<attnmux::Tensor<kDims>> {
  NB_TYPE_CASTER(attnmux::Tensor<kDims>, const_name("torch.Tensor"))

  bool from_python(handle object, std::uint8_t, cleanup_list*) noexcept {
    value.shape.fill(1);
    return attnmux::TorchTensors::read(object, value);
  }
};
