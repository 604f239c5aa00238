// Python's C interface, on the stable ABI, with C++'s errors and lifetimes.
#pragma once

#include <Python.h>

#include <memory>

#include "tensors.h"

namespace leanadam {

struct PythonError {};  // an exception is already set

template <class Result>
Result checked(Result result) {
  if (!result) throw PythonError{};
  return result;
}

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// A list of `make(index)`, each a new reference.
Owned list_of(size_t count, auto make) {
  Owned list(checked(PyList_New(count)));
  for (size_t i = 0; i < count; ++i) PyList_SetItem(list.get(), i, checked(make(i)));
  return list;
}

class WithoutGil {
  PyThreadState* state = PyEval_SaveThread();

 public:
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

// Reads torch tensors through DLPack's C interface, which allocates nothing. Where torch is too old to offer that,
// `tensor_class` is None and the tensors come as capsules.
class TensorReader {
  PyObject* tensor_class;
  int (*describe)(void* object, DLPackTensor* out) = nullptr;

 public:
  explicit TensorReader(PyObject* tensor_class) : tensor_class(tensor_class) {
    if (tensor_class == Py_None) return;
    const Owned api(checked(PyObject_GetAttrString(tensor_class, "__dlpack_c_exchange_api__")));
    const auto* table = static_cast<const DLPackApi*>(checked(PyCapsule_GetPointer(api.get(), "dlpack_exchange_api")));
    require(PyType_Check(tensor_class) && table->major_version == 1 && table->describe, "this torch",
            "its DLPack interface is not version 1");
    describe = table->describe;
  }

  Tensor operator()(PyObject* object, const char* subject) const {
    DLPackTensor tensor;
    if (describe) {
      require(PyObject_TypeCheck(object, (PyTypeObject*)tensor_class), subject, "not a tensor");
      checked(describe(object, &tensor) == 0);
    } else {
      tensor = *static_cast<const DLPackTensor*>(checked(PyCapsule_GetPointer(object, "dltensor")));
    }
    return read_tensor(tensor, subject);
  }

  Tensor floats(PyObject* object, const char* subject) const {
    const Tensor tensor = (*this)(object, subject);
    require(int(tensor.dtype) < kFloatDtypes, subject, "not fp32, bf16 or fp16");
    return tensor;
  }
};

template <Owned (*function)(PyObject*)>
PyObject* translating_errors(PyObject*, PyObject* arguments) {
  try {
    return function(arguments).release();
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
  return nullptr;
}

}  // namespace leanadam
