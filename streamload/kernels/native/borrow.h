/* How the module's functions get at Python's buffers, and let go of the GIL while they work on them. */
#ifndef STREAMLOAD_BORROW_H
#define STREAMLOAD_BORROW_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

/* Work on fewer bytes is over sooner than the GIL could be taken back after letting it go. */
enum { WORTH_THE_GIL = 1 << 16 };

#define WITHOUT_THE_GIL(bytes, statement)                                               \
    do {                                                                                \
        PyThreadState *saved = (bytes) >= WORTH_THE_GIL ? PyEval_SaveThread() : NULL;   \
        statement;                                                                      \
        if (saved) PyEval_RestoreThread(saved);                                         \
    } while (0)

/* The buffers that one call has borrowed. Once borrowing has failed, an exception is set and it does nothing more. */
typedef struct {
    Py_buffer *views;
    size_t count;
    bool failed;
} Borrowed;

static inline Borrowed room_for(size_t buffers) {
    Borrowed borrowed = {PyMem_Calloc(buffers, sizeof(Py_buffer)), 0, false};
    if (!borrowed.views) borrowed.failed = !PyErr_NoMemory();
    return borrowed;
}

/* The object's contiguous bytes. None has no bytes, and NULL for their address. */
static inline Bytes borrow(Borrowed *borrowed, PyObject *object, int flags) {
    if (borrowed->failed || object == Py_None) return (Bytes){NULL, 0};
    Py_buffer *view = &borrowed->views[borrowed->count];
    if ((borrowed->failed = !object || PyObject_GetBuffer(object, view, flags))) return (Bytes){NULL, 0};
    borrowed->count++;
    return (Bytes){view->buf, (size_t)view->len};
}

static inline void require(Borrowed *borrowed, bool condition, const char *message) {
    if (borrowed->failed || condition) return;
    PyErr_SetString(PyExc_ValueError, message);
    borrowed->failed = true;
}

static inline void *allocate(Borrowed *borrowed, size_t count, size_t size) {
    void *memory = borrowed->failed ? NULL : PyMem_Calloc(count, size);
    if (!borrowed->failed && !memory) borrowed->failed = !PyErr_NoMemory();
    return memory;
}

/* Releases the buffers, and tells whether the call has succeeded. */
static inline bool give_back(Borrowed *borrowed) {
    while (borrowed->count) PyBuffer_Release(&borrowed->views[--borrowed->count]);
    PyMem_Free(borrowed->views);
    return !borrowed->failed;
}

/* Appends a new object, which may be NULL after an error, and gives up the reference to it. */
static inline bool append_new(PyObject *list, PyObject *item) {
    bool appended = item && !PyList_Append(list, item);
    Py_XDECREF(item);
    return appended;
}

#endif
