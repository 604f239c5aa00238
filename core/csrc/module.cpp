// leanadam._native: the Python face of the kernel, on the stable ABI. backends/native.py is its only caller.
// A call checks all of its arguments before it reads or writes an element.

#include <Python.h>

#include <cstring>

#include "batch.h"
#include "dispatch.h"

namespace leanadam {
namespace {

struct PythonError {};  // an exception is already set

template <class Result>
Result checked(Result result) {
  if (!result) throw PythonError{};
  return result;
}

class WithoutGil {
  PyThreadState* state = PyEval_SaveThread();

 public:
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

const Kernel& kernel_for(const char* name) {
  for (const InstructionSet& set : runnable_instruction_sets()) {
    if (!std::strcmp(set.name, name)) return *set.kernel;
  }
  throw std::invalid_argument(std::string("this processor or build lacks the instruction set ") + name);
}

// Reads torch tensors through DLPack's C interface, which allocates nothing. Where torch is too old to offer that,
// `tensor_class` is None and the tensors come as capsules.
class TensorReader {
  PyObject* tensor_class;
  int (*describe)(void* object, DLPackTensor* out) = nullptr;

 public:
  explicit TensorReader(PyObject* tensor_class) : tensor_class(tensor_class) {
    if (tensor_class == Py_None) return;
    PyObject* api = checked(PyObject_GetAttrString(tensor_class, "__dlpack_c_exchange_api__"));
    Py_DECREF(api);  // the class keeps it
    const auto* table = static_cast<const DLPackApi*>(checked(PyCapsule_GetPointer(api, "dlpack_exchange_api")));
    require(table->major_version == 1 && table->describe, "this torch", "its DLPack interface is not version 1");
    describe = table->describe;
  }

  DLPackTensor operator()(PyObject* object) const {
    if (!describe) return *static_cast<const DLPackTensor*>(checked(PyCapsule_GetPointer(object, "dltensor")));
    require(PyType_Check(tensor_class) && PyObject_TypeCheck(object, (PyTypeObject*)tensor_class), "an argument",
            "not a tensor");
    DLPackTensor tensor;
    checked(describe(object, &tensor) == 0);
    return tensor;
  }
};

Request read_request(PyObject* tuple, const TensorReader& open) {
  Request request{};
  Coefficients& c = request.coefficients;
  PyObject *weights, *grad, *state;
  checked(PyArg_ParseTuple(tuple, "OOO!iipiLLLLLL(fffffffffp)", &weights, &grad, &PyTuple_Type, &state, &request.format,
                           &request.mode, &request.amsgrad, &request.block_size, &request.columns, &request.seed,
                           &request.stream, &request.step, &request.first, &request.row_gap, &c.grad_scale, &c.l2,
                           &c.beta1, &c.first_gain, &c.beta2, &c.second_gain, &c.eps, &c.decay, &c.step_size,
                           &request.moves_weights));
  request.weights = read_floats(open(weights), "a parameter");
  request.grad = read_floats(open(grad), "a gradient");
  require(PyTuple_Size(state) <= kMostStateTensors + 1, "the state", "wrong number of tensors");
  request.state_count = int(PyTuple_Size(state));
  for (int i = 0; i < request.state_count; ++i) {
    PyObject* item = PyTuple_GetItem(state, i);
    if (!PyList_Check(item)) {
      request.state[i] = read_tensor(open(item), "a state tensor");
      continue;
    }
    for (Py_ssize_t page = 0; page < PyList_Size(item); ++page) {
      request.pages[i].push_back(read_tensor(open(PyList_GetItem(item, page)), "a page"));
    }
  }
  return request;
}

// Makes a list of `make(item)`, each a new reference.
template <class Items, class Make>
PyObject* list_of(Items&& items, Make make) {
  PyObject* list = checked(PyList_New(items.size()));
  for (size_t i = 0; i < items.size(); ++i) {
    PyObject* item = make(items[i]);
    if (!item) {
      Py_DECREF(list);
      throw PythonError{};
    }
    PyList_SetItem(list, i, item);
  }
  return list;
}

PyObject* into_capsule(std::unique_ptr<NewPage, Free>& page) {
  PyObject* capsule = PyCapsule_New(page.get(), "dltensor", [](PyObject* self) {
    if (PyCapsule_IsValid(self, "dltensor"))
      std::free(PyCapsule_GetPointer(self, "dltensor"));  // torch renames what it adopts
  });
  if (capsule) page.release();
  return capsule;
}

PyObject* instruction_sets(PyObject*) {
  return list_of(runnable_instruction_sets(), [](const InstructionSet& set) { return PyUnicode_FromString(set.name); });
}

PyObject* update(PyObject* arguments) {
  const char* isa;
  int threads;
  PyObject *tensor_class, *requests;
  checked(PyArg_ParseTuple(arguments, "siOO!", &isa, &threads, &tensor_class, &PyList_Type, &requests));
  const Kernel& kernel = kernel_for(isa);
  const TensorReader open(tensor_class);
  std::vector<Job> jobs;
  jobs.reserve(PyList_Size(requests));
  for (Py_ssize_t i = 0; i < PyList_Size(requests); ++i) {
    add_jobs(jobs, kernel, read_request(PyList_GetItem(requests, i), open));
  }
  std::vector<NewPages> pages(jobs.size());
  {
    WithoutGil released;
    run_jobs(jobs, pages, threads);
  }
  std::vector<std::unique_ptr<NewPage, Free>> in_order;
  for (size_t i = 0; i < jobs.size(); ++i) {
    for (int moment = 0; jobs[i].format->page_is_whole && moment < 2 + jobs[i].amsgrad; ++moment) {
      if (!pages[i][moment]) throw std::bad_alloc();
      in_order.push_back(std::move(pages[i][moment]));
    }
  }
  return list_of(in_order, into_capsule);
}

PyObject* sums_of_squares(PyObject* arguments) {
  const char* isa;
  int threads, finite_only;
  PyObject *tensor_class, *items;
  checked(PyArg_ParseTuple(arguments, "siOO!p", &isa, &threads, &tensor_class, &PyList_Type, &items, &finite_only));
  const Kernel& kernel = kernel_for(isa);
  const TensorReader open(tensor_class);
  std::vector<Tensor> tensors;
  for (Py_ssize_t i = 0; i < PyList_Size(items); ++i) {
    tensors.push_back(read_floats(open(PyList_GetItem(items, i)), "a tensor"));
  }
  std::vector<Sum> sums;
  {
    WithoutGil released;
    sums = sum_squares(kernel, tensors, finite_only, threads);
  }
  return list_of(sums, [](const Sum& sum) { return Py_BuildValue("dd", sum.squares, sum.count); });
}

template <PyObject* (*function)(PyObject*)>
PyObject* translating_errors(PyObject*, PyObject* arguments) {
  try {
    return function(arguments);
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
  return nullptr;
}

PyMethodDef methods[] = {
    {"instruction_sets", translating_errors<instruction_sets>, METH_VARARGS, "Those that can run here, best first."},
    {"update", translating_errors<update>, METH_VARARGS,
     "update(isa, threads, tensor_class, requests): one step, in place. Returns the new pages."},
    {"sum_squares", translating_errors<sums_of_squares>, METH_VARARGS,
     "sum_squares(isa, threads, tensor_class, tensors, finite_only): a (sum, count) for each tensor."},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", "leanadam's CPU kernel.", 0, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace leanadam

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&leanadam::module); }
