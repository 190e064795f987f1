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
  std::array<Index, kDims> shape, strides;  // In elements.

  bool empty() const { return std::find(shape.begin(), shape.end(), 0) != shape.end(); }
  char* data() const { return address || empty() ? address : throw NoMemory(); }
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
    type_ = nb::object(nb::module_::import_("torch").attr("Tensor")).release();
    const nb::object capsule = nb::getattr(type_, "__dlpack_c_exchange_api__", nb::none());
    constexpr const char* kName = "dlpack_exchange_api";
    if (!PyCapsule_IsValid(capsule.ptr(), kName)) return;
    const auto* table =
        static_cast<const DLPackExchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (table->major == 1 && table->describe) exchange_ = table;
  }

  template <std::size_t kDims>
  static bool read(nb::handle object, Tensor<kDims>& to) noexcept {
    nb::dlpack::dltensor found;
    // A subclass may have its own idea of its memory.
    if (exchange_ && object.type().is(type_)) {
      if (exchange_->describe(object.ptr(), &found) == 0 && found.ndim == kDims && found.strides &&
          found.device.device_type == nb::device::cpu::value) {
        to.address = found.data ? static_cast<char*>(found.data) + found.byte_offset : nullptr;
        std::copy_n(found.shape, kDims, to.shape.begin());
        std::copy_n(found.strides, kDims, to.strides.begin());
        return true;
      }
      PyErr_Clear();
    }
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

 private:
  static inline nb::handle type_;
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
