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

const DLPackTensor& open_capsule(PyObject* capsule) {
  return *static_cast<const DLPackTensor*>(checked(PyCapsule_GetPointer(capsule, "dltensor")));
}

Request read_request(PyObject* tuple) {
  Request request{};
  Coefficients& c = request.coefficients;
  PyObject *weights, *grad, *state;
  checked(PyArg_ParseTuple(tuple, "OOO!iipiLLLLLp(fffffffff)", &weights, &grad, &PyList_Type, &state, &request.format,
                           &request.mode, &request.amsgrad, &request.block_size, &request.columns, &request.seed,
                           &request.stream, &request.step, &request.first, &request.moves_weights, &c.grad_scale, &c.l2,
                           &c.beta1, &c.first_gain, &c.beta2, &c.second_gain, &c.eps, &c.decay,
                           &c.step_size));
  request.weights = read_floats(open_capsule(weights), "a parameter");
  request.grad = read_floats(open_capsule(grad), "a gradient");
  require(PyList_Size(state) <= kMostStateTensors + 1, "the state", "wrong number of tensors");
  request.state_count = int(PyList_Size(state));
  for (int i = 0; i < request.state_count; ++i) {
    request.state[i] = read_tensor(open_capsule(PyList_GetItem(state, i)), "a state tensor");
  }
  return request;
}

// Makes a list of `make(item)`, each a new reference.
template <class Items, class Make>
PyObject* list_of(const Items& items, Make make) {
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

PyObject* instruction_sets(PyObject*) {
  return list_of(runnable_instruction_sets(), [](const InstructionSet& set) { return PyUnicode_FromString(set.name); });
}

PyObject* update(PyObject* arguments) {
  const char* isa;
  int threads;
  PyObject* requests;
  checked(PyArg_ParseTuple(arguments, "siO!", &isa, &threads, &PyList_Type, &requests));
  const Kernel& kernel = kernel_for(isa);
  std::vector<Job> jobs;
  jobs.reserve(PyList_Size(requests));
  for (Py_ssize_t i = 0; i < PyList_Size(requests); ++i) {
    const Request request = read_request(PyList_GetItem(requests, i));
    if (request.weights.size) jobs.push_back(make_job(kernel, request));
  }
  {
    WithoutGil released;
    run_jobs(jobs, threads);
  }
  return Py_BuildValue("");
}

PyObject* sums_of_squares(PyObject* arguments) {
  const char* isa;
  int threads, finite_only;
  PyObject* capsules;
  checked(PyArg_ParseTuple(arguments, "siO!p", &isa, &threads, &PyList_Type, &capsules, &finite_only));
  const Kernel& kernel = kernel_for(isa);
  std::vector<Tensor> tensors;
  for (Py_ssize_t i = 0; i < PyList_Size(capsules); ++i) {
    tensors.push_back(read_floats(open_capsule(PyList_GetItem(capsules, i)), "a tensor"));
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
    {"update", translating_errors<update>, METH_VARARGS, "update(isa, threads, requests): one step, in place."},
    {"sum_squares", translating_errors<sums_of_squares>, METH_VARARGS,
     "sum_squares(isa, threads, capsules, finite_only): a (sum, count) for each tensor."},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", "leanadam's CPU kernel.", 0, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace leanadam

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&leanadam::module); }
