/* Lends buffers, and takes each back once nothing refers to it. All of it runs under the GIL, and runs no Python code
 * when a loan ends, so that can neither wait for a lock nor swallow a Ctrl-C. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

/* All buffers together may take a twentieth more than the most that were in use at once. */
enum { SLACK_DIVISOR = 20 };

/* The memory belongs to `view.obj`. */
typedef struct Buffer {
    Py_buffer view;
    struct Buffer *next;
} Buffer;

/* A lender shares this with its loans, which may outlive it. */
typedef struct {
    Buffer *idle; /* The latest to come back is first. */
    size_t loans, lent_bytes, idle_bytes, most_lent_bytes;
    bool closed;
} Stock;

typedef struct {
    PyObject_HEAD
    Stock *stock;
    PyObject *allocate;
} Lender;

typedef struct {
    PyObject_HEAD
    Stock *stock;
    Buffer *buffer;
} Loan;

static PyTypeObject *loan_type;

static void free_buffer(Buffer *buffer) {
    PyBuffer_Release(&buffer->view);
    PyMem_Free(buffer);
}

static void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static Buffer *take_idle(Stock *stock, Buffer **place) {
    Buffer *buffer = *place;
    *place = buffer->next;
    stock->idle_bytes -= (size_t)buffer->view.len;
    return buffer;
}

/* The place of the smallest idle buffer with a size in this range, or NULL. */
static Buffer **smallest_idle(Stock *stock, size_t least, size_t most) {
    Buffer **best = NULL;
    for (Buffer **place = &stock->idle; *place; place = &(*place)->next) {
        size_t size = (size_t)(*place)->view.len;
        if (least <= size && size <= most) best = place, most = size - 1;
    }
    return best;
}

static Buffer *new_buffer(PyObject *allocate, size_t size) {
    Buffer *buffer = PyMem_Malloc(sizeof(Buffer));
    if (!buffer) return (Buffer *)PyErr_NoMemory();
    /* With a little to spare, it fits the next of its kind. */
    PyObject *memory = PyObject_CallFunction(allocate, "n", (Py_ssize_t)(size + size / 16));
    bool failed = !memory || PyObject_GetBuffer(memory, &buffer->view, PyBUF_WRITABLE);
    Py_XDECREF(memory);
    if (failed) PyMem_Free(buffer);
    return failed ? NULL : buffer;
}

static PyObject *lend(PyObject *self, PyObject *argument) {
    Stock *stock = ((Lender *)self)->stock;
    Py_ssize_t size = PyLong_AsSsize_t(argument);
    if (size <= 0 || size > PY_SSIZE_T_MAX / 2)
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "the size is out of range");
    Buffer **place = smallest_idle(stock, (size_t)size, 2 * (size_t)size);
    Buffer *buffer = place ? take_idle(stock, place) : new_buffer(((Lender *)self)->allocate, (size_t)size);
    Loan *loan = buffer ? PyObject_New(Loan, loan_type) : NULL;
    if (!loan) {
        if (buffer) free_buffer(buffer);
        return NULL;
    }
    loan->stock = stock, loan->buffer = buffer;
    stock->loans++, stock->lent_bytes += (size_t)buffer->view.len;
    if (stock->lent_bytes > stock->most_lent_bytes) stock->most_lent_bytes = stock->lent_bytes;
    while (stock->lent_bytes + stock->idle_bytes > stock->most_lent_bytes + stock->most_lent_bytes / SLACK_DIVISOR)
        free_buffer(take_idle(stock, smallest_idle(stock, 0, SIZE_MAX)));
    return (PyObject *)loan;
}

static int loan_buffer(PyObject *self, Py_buffer *view, int flags) {
    Py_buffer *own = &((Loan *)self)->buffer->view;
    return PyBuffer_FillInfo(view, self, own->buf, own->len, 0, flags);
}

static void end_loan(PyObject *self) {
    Stock *stock = ((Loan *)self)->stock;
    Buffer *buffer = ((Loan *)self)->buffer;
    stock->loans--, stock->lent_bytes -= (size_t)buffer->view.len;
    if (stock->closed) {
        if (!stock->loans) PyMem_Free(stock);
        free_buffer(buffer);
    } else {
        buffer->next = stock->idle, stock->idle = buffer;
        stock->idle_bytes += (size_t)buffer->view.len;
    }
    free_object(self);
}

static PyObject *new_lender(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *allocate;
    if (!PyArg_ParseTuple(args, "O", &allocate)) return NULL;
    Stock *stock = PyMem_Calloc(1, sizeof(Stock));
    if (!stock) return PyErr_NoMemory();
    Lender *lender = PyObject_New(Lender, type);
    if (lender) lender->stock = stock, lender->allocate = Py_NewRef(allocate);
    else PyMem_Free(stock);
    return (PyObject *)lender;
}

static void end_lender(PyObject *self) {
    Stock *stock = ((Lender *)self)->stock;
    while (stock->idle) free_buffer(take_idle(stock, &stock->idle));
    stock->closed = true;
    if (!stock->loans) PyMem_Free(stock);
    Py_DECREF(((Lender *)self)->allocate);
    free_object(self);
}

static PyMethodDef lender_methods[] = {{"lend", lend, METH_O, NULL}, {NULL, NULL, 0, NULL}};
static PyType_Slot lender_slots[] = {
    {Py_tp_new, new_lender}, {Py_tp_dealloc, end_lender}, {Py_tp_methods, lender_methods}, {0, NULL}};
static PyType_Slot loan_slots[] = {{Py_bf_getbuffer, loan_buffer}, {Py_tp_dealloc, end_loan}, {0, NULL}};
static PyType_Spec lender_spec = {"streamload.kernels._native.Lender", sizeof(Lender), 0, Py_TPFLAGS_DEFAULT, lender_slots};
static PyType_Spec loan_spec = {"streamload.kernels._native.Loan", sizeof(Loan), 0,
                                Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, loan_slots};

int add_lender(PyObject *module) {
    loan_type = (PyTypeObject *)PyType_FromSpec(&loan_spec);
    PyObject *lender_type = loan_type ? PyType_FromSpec(&lender_spec) : NULL;
    int failed = PyModule_AddObjectRef(module, "Lender", lender_type);
    Py_XDECREF(lender_type);
    return failed;
}
