/* Lends buffers, and takes each back once nothing refers to it. It runs no Python code when a loan ends, so that
 * cannot swallow a Ctrl-C. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "kernels.h"

/* Without a GIL, a stock has a lock. Nothing is allocated or freed while it is held, since that may end a loan. */
#ifdef Py_GIL_DISABLED
#define LOCK(stock) PyMutex_Lock(&(stock)->mutex)
#define UNLOCK(stock) PyMutex_Unlock(&(stock)->mutex)
#else
#define LOCK(stock)
#define UNLOCK(stock)
#endif

/* All buffers together may take half as much again as the most that were in use at once, since sizes vary. */
enum { SLACK_DIVISOR = 2 };

/* The memory belongs to `view.obj`. */
typedef struct Buffer {
    Py_buffer view;
    struct Buffer *next;
} Buffer;

/* A lender shares this with its loans, which may outlive it. */
typedef struct {
    Buffer *idle; /* The latest to come back is first. */
    size_t loans, bytes, asked_bytes, most_asked_bytes;
    bool closed;
#ifdef Py_GIL_DISABLED
    PyMutex mutex;
#endif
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
    size_t asked;
} Loan;

static PyTypeObject *loan_type;

static void free_buffer(Buffer *buffer) {
#ifdef __linux__
    /* glibc would keep the pages, in holes that later buffers do not fit, and a long run's memory would creep up. */
    size_t page = (size_t)sysconf(_SC_PAGESIZE), size = (size_t)buffer->view.len, skip = -(size_t)buffer->view.buf % page;
    if (size > skip) madvise((char *)buffer->view.buf + skip, (size - skip) / page * page, MADV_DONTNEED);
#endif
    PyBuffer_Release(&buffer->view);
    PyMem_Free(buffer);
}

static void free_buffers(Buffer *first) {
    for (Buffer *next; first; first = next) next = first->next, free_buffer(first);
}

static void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static Buffer *take_idle(Buffer **place) {
    Buffer *buffer = *place;
    *place = buffer->next;
    return buffer;
}

/* The place of the smallest idle buffer that has so many bytes, or NULL. */
static Buffer **best_fit(Stock *stock, size_t size) {
    Buffer **best = NULL;
    for (Buffer **place = &stock->idle; *place; place = &(*place)->next)
        if ((size_t)(*place)->view.len >= size && (!best || (*place)->view.len < (*best)->view.len)) best = place;
    return best;
}

/* Takes out the buffers that have been idle for longest, and returns them as a list. */
static Buffer *shrink(Stock *stock, size_t most_bytes) {
    Buffer *surplus = NULL;
    while (stock->idle && stock->bytes > most_bytes) {
        Buffer **last = &stock->idle;
        while ((*last)->next) last = &(*last)->next;
        Buffer *oldest = take_idle(last);
        stock->bytes -= (size_t)oldest->view.len;
        oldest->next = surplus, surplus = oldest;
    }
    return surplus;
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
    LOCK(stock);
    size_t asked = (size_t)size, needed = stock->asked_bytes + asked;
    if (needed > stock->most_asked_bytes) stock->most_asked_bytes = needed;
    size_t most_bytes = stock->most_asked_bytes + stock->most_asked_bytes / SLACK_DIVISOR;
    /* A buffer that is much too large is only taken where a new one would push out others. */
    Buffer **place = best_fit(stock, asked);
    if (place && (size_t)(*place)->view.len / (stock->bytes + asked <= most_bytes ? 2 : 8) > asked) place = NULL;
    Buffer *idle = place ? take_idle(place) : NULL;
    UNLOCK(stock);
    Buffer *buffer = idle ? idle : new_buffer(((Lender *)self)->allocate, asked);
    if (!buffer) return NULL;
    Loan *loan = PyObject_New(Loan, loan_type);
    LOCK(stock);
    if (!idle) stock->bytes += (size_t)buffer->view.len;
    if (loan) {
        loan->stock = stock, loan->buffer = buffer, loan->asked = asked;
        stock->loans++, stock->asked_bytes += asked;
    } else {
        buffer->next = stock->idle, stock->idle = buffer;
    }
    Buffer *surplus = shrink(stock, most_bytes);
    UNLOCK(stock);
    free_buffers(surplus);
    return (PyObject *)loan;
}

static int loan_buffer(PyObject *self, Py_buffer *view, int flags) {
    Py_buffer *own = &((Loan *)self)->buffer->view;
    return PyBuffer_FillInfo(view, self, own->buf, own->len, 0, flags);
}

static void end_loan(PyObject *self) {
    Stock *stock = ((Loan *)self)->stock;
    Buffer *buffer = ((Loan *)self)->buffer;
    LOCK(stock);
    stock->loans--, stock->asked_bytes -= ((Loan *)self)->asked;
    bool closed = stock->closed, is_last = closed && !stock->loans;
    if (!closed) buffer->next = stock->idle, stock->idle = buffer;
    UNLOCK(stock);
    if (closed) free_buffer(buffer);
    if (is_last) PyMem_Free(stock);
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
    LOCK(stock);
    Buffer *idle = stock->idle;
    bool is_last = !stock->loans;
    stock->idle = NULL, stock->closed = true;
    UNLOCK(stock);
    free_buffers(idle);
    if (is_last) PyMem_Free(stock);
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
