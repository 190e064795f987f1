// A torch tensor as an argument, read without linking to libtorch.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>

#include "tensor.h"
#include "torch_library.h"

namespace attnmux {

namespace nb = nanobind;

// DLPack's table of C functions, in its version 1. It describes a tensor ten times as fast as the
// tensor's Python methods do, which matters to a small call.
struct DLPackExchange {
  std::uint32_t major, minor;
  void *older, *allocate, *export_owned, *import_owned;
  int (*describe)(void* tensor, nb::dlpack::dltensor* to);
};

// A function of torch's stable C interface. Its handle points to a tensor's `_cdata`.
using TorchGetter = std::int32_t (*)(void* handle, std::int64_t* value);

class TorchTensors {
 public:
  static void find() {
    const nb::module_ torch = nb::module_::import_("torch");
    type_ = nb::object(torch.attr("Tensor")).release();
    empty_like_ = nb::object(torch.attr("empty_like")).release();
    num_threads_ = nb::object(torch.attr("get_num_threads")).release();
    dispatch_modes_ = nb::object(torch.attr("_C").attr("_len_torch_dispatch_stack")).release();
    increment_version_ = nb::object(torch.attr("_C").attr("_increment_version")).release();
    forward_ad_ = nb::module_::import_("torch.autograd.forward_ad").release();
    is_neg_ = nb::object(type_.attr("is_neg")).release();
    storage_bytes_ = torch_function<TorchGetter>("aoti_torch_get_storage_size");
    storage_offset_ = torch_function<TorchGetter>("aoti_torch_get_storage_offset");
    cdata_ = nb::object(type_.attr("_cdata")).release();
    requires_grad_ = nb::object(type_.attr("requires_grad")).release();
    bool_ = nb::object(torch.attr("bool")).release();
    dual_level_ = PyUnicode_InternFromString("_current_level");
    const char* const names[] = {"float32", "bfloat16", "float16", "int32", "int64"};
    for (std::size_t i = 0; i < dtypes_.size(); ++i) {
      dtypes_[i] = nb::object(torch.attr(names[i])).release();
    }
    const nb::object capsule = nb::getattr(type_, "__dlpack_c_exchange_api__", nb::none());
    constexpr const char* kName = "dlpack_exchange_api";
    if (!PyCapsule_IsValid(capsule.ptr(), kName)) return;
    const auto* table =
        static_cast<const DLPackExchange*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (table->major == 1 && table->describe) exchange_ = table;
  }

  // False unless it is a tensor with so many axes. One that cannot be used gets no address.
  template <std::size_t kDims>
  static bool read(nb::handle object, Tensor<kDims>& to) noexcept {
    if (!describe(object, to) && !ask(object, to)) return false;
    if (to.address && !to.empty() && !lies_in_storage(object, to)) to.address = nullptr;
    return true;
  }

  // Accepts only a plain CPU tensor that has an address. This runs no Python. One with fewer
  // axes, but at least `fewest`, gets leading axes of size 1.
  template <std::size_t kDims>
  static bool read_plain(nb::handle object, Tensor<kDims>& to, int fewest = kDims) {
    return describe(object, to, fewest) && to.address && !to.empty();
  }

  template <std::size_t kDims>
  static bool read_typed(nb::handle object, Dtype wanted, Tensor<kDims>& to) {
    return read_plain(object, to) && to.element == element_of(wanted);
  }

  // Whether a tensor is no more than the values at its addresses. A lazily negated one is not.
  template <std::size_t kDims>
  static bool is_ordinary(nb::handle object, const Tensor<kDims>& tensor) {
    return get(requires_grad_, object).is(Py_False) && is_neg_(object).is(Py_False) &&
           lies_in_storage(object, tensor);
  }

  // Whether a dispatch mode must see the call, or a tensor may have a tangent.
  static bool is_watched() {
    return nb::cast<int>(dispatch_modes_()) > 0 ||
           nb::cast<int>(nb::getattr(forward_ad_, dual_level_)) >= 0;
  }

  // Tells autograd, which may have saved these tensors, that they have been overwritten.
  template <class... Handles>
  static void mark_written(Handles... tensors) {
    try {
      increment_version_(nb::make_tuple(tensors...));
    } catch (const nb::python_error& error) {
      // One that was made in inference mode and then got other data has no version to advance.
      if (!error.matches(PyExc_RuntimeError)) throw;
      if constexpr (sizeof...(tensors) > 1) (mark_written(tensors), ...);
    }
  }

  static nb::object empty_like(nb::handle tensor) { return empty_like_(tensor); }
  static int num_threads() { return nb::cast<int>(num_threads_()); }

 private:
  // A plain tensor's attribute, without the search for its descriptor.
  static nb::object get(nb::handle descriptor, nb::handle object) {
    const auto getter =
        reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(descriptor.ptr()), Py_tp_descr_get));
    PyObject* const value = getter(descriptor.ptr(), object.ptr(), type_.ptr());
    return value ? nb::steal(value) : throw nb::python_error();
  }

  template <std::size_t kDims>
  static bool describe(nb::handle object, Tensor<kDims>& to, int fewest = kDims) noexcept {
    // A subclass may have its own idea of its memory.
    if (!exchange_ || !object.type().is(type_)) return false;
    nb::dlpack::dltensor found;
    if (exchange_->describe(object.ptr(), &found) != 0 || found.ndim < fewest ||
        found.ndim > int(kDims) || !found.strides ||
        found.device.device_type != nb::device::cpu::value) {
      PyErr_Clear();
      return false;
    }
    to.address = found.data ? static_cast<char*>(found.data) + found.byte_offset : nullptr;
    to.shape.fill(1), to.strides.fill(0);
    std::copy_n(found.shape, found.ndim, to.shape.end() - found.ndim);
    std::copy_n(found.strides, found.ndim, to.strides.end() - found.ndim);
    to.element = element_in(found.dtype);
    return true;
  }

  static Element element_in(nb::dlpack::dtype dtype) {
    using Code = nb::dlpack::dtype_code;
    const auto is = [&](Code code, int bits) {
      return Code(dtype.code) == code && dtype.bits == bits;
    };
    if (is(Code::Float, 32)) return Element::float32;
    if (is(Code::Bfloat, 16)) return Element::bfloat16;
    if (is(Code::Float, 16)) return Element::float16;
    if (is(Code::Int, 32)) return Element::int32;
    if (is(Code::Int, 64)) return Element::int64;
    if (is(Code::Bool, 8)) return Element::flag;
    return dtype.bits == 8 ? Element::byte : Element::other;
  }

  // The slow way to what `describe` finds, through the tensor's Python methods.
  template <std::size_t kDims>
  static bool ask(nb::handle object, Tensor<kDims>& to) noexcept {
    try {
      if (!nb::isinstance(object, type_) || !nb::try_cast(object.attr("shape"), to.shape))
        return false;
      const nb::object dtype = object.attr("dtype");
      to.element = nb::cast<int>(dtype.attr("itemsize")) == 1 ? Element::byte : Element::other;
      for (std::size_t i = 0; i < dtypes_.size(); ++i) {
        if (dtype.is(dtypes_[i])) to.element = Element(i);
      }
      if (dtype.is(bool_)) to.element = Element::flag;
      if (nb::cast<bool>(object.attr("is_cpu")) &&
          nb::try_cast(object.attr("stride")(), to.strides)) {
        to.address = reinterpret_cast<char*>(nb::cast<std::uintptr_t>(object.attr("data_ptr")()));
      }
    } catch (const std::exception&) {
      to.address = nullptr;
    }
    return true;
  }

  // A tensor keeps its shape when its storage is freed or shrunk, and DLPack does not show that.
  template <std::size_t kDims>
  static bool lies_in_storage(nb::handle object, const Tensor<kDims>& tensor) noexcept {
    const Range addresses = tensor.addresses();
    std::int64_t offset, bytes;
    try {
      // Python's way makes an object for the storage, which takes a microsecond for a new tensor.
      if (storage_bytes_ && storage_offset_ && object.type().is(type_)) {
        auto cdata = nb::cast<std::uintptr_t>(get(cdata_, object));
        if (storage_bytes_(&cdata, &bytes) || storage_offset_(&cdata, &offset)) return false;
      } else {
        offset = nb::cast<Index>(object.attr("storage_offset")());
        bytes = nb::cast<Index>(object.attr("untyped_storage")().attr("nbytes")());
      }
    } catch (const std::exception&) {
      return false;
    }
    const Index begin = addresses.begin - offset * element_bytes(tensor.element);
    return begin != 0 && addresses.end <= begin + bytes;
  }

  static inline nb::handle type_, empty_like_, num_threads_, dispatch_modes_, increment_version_;
  static inline nb::handle forward_ad_, dual_level_, is_neg_, requires_grad_, cdata_, bool_;
  static inline TorchGetter storage_bytes_ = nullptr, storage_offset_ = nullptr;
  static inline std::array<nb::handle, 5> dtypes_;  // In the order of Element.
  static inline const DLPackExchange* exchange_ = nullptr;
};

}  // namespace attnmux

template <std::size_t kDims>
struct nanobind::detail::type_caster<attnmux::Tensor<kDims>> {
  NB_TYPE_CASTER(attnmux::Tensor<kDims>, const_name("torch.Tensor"))

  bool from_python(handle object, std::uint8_t, cleanup_list*) noexcept {
    value = {};
    value.shape.fill(1);
    return attnmux::TorchTensors::read(object, value);
  }
};
