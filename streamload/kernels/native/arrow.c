/* Reads the flatbuffer of an Arrow record batch. All that is unusual is left to `formats/arrow/messages.py`, which
 * names the fault. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

enum { RECORD_BATCH = 3, PAIR = 16 };

/* Once a read has failed, all others give 0. */
typedef struct {
    Bytes bytes;
    bool failed;
} Flatbuffer;

static uint64_t number(Flatbuffer *flat, uint64_t at, size_t size) {
    uint64_t value = 0;
    if ((flat->failed |= at > flat->bytes.size || size > flat->bytes.size - at)) return 0;
    while (size--) value = value << 8 | flat->bytes.data[at + size];
    return value;
}

static uint64_t follow(Flatbuffer *flat, uint64_t pointer) { return pointer + number(flat, pointer, 4); }

/* Where a table's field lies, or 0 if it has none. */
static uint64_t field(Flatbuffer *flat, uint64_t table, unsigned slot) {
    uint64_t slots = table - (uint64_t)(int32_t)number(flat, table, 4);
    uint64_t offset = 4 + 2 * slot < number(flat, slots, 2) ? number(flat, slots + 4 + 2 * slot, 2) : 0;
    return offset ? table + offset : 0;
}

static int64_t scalar(Flatbuffer *flat, uint64_t table, unsigned slot, size_t size) {
    uint64_t at = field(flat, table, slot);
    int64_t value = at ? (int64_t)number(flat, at, size) : 0;
    flat->failed |= value < 0;
    return value;
}

/* A vector of pairs that are not negative, and whose sum is at most `most`. */
static PyObject *pairs(Flatbuffer *flat, uint64_t pointer, uint64_t most) {
    uint64_t start = follow(flat, pointer), count = number(flat, start, 4);
    flat->failed |= !pointer || count > flat->bytes.size / PAIR;
    PyObject *all = PyTuple_New(flat->failed ? 0 : (Py_ssize_t)count);
    for (Py_ssize_t i = 0; all && i < PyTuple_Size(all); i++) {
        uint64_t at = start + 4 + PAIR * (uint64_t)i, first = number(flat, at, 8), second = number(flat, at + 8, 8);
        flat->failed |= (int64_t)(first | second) < 0 || first + second > most;
        PyObject *pair = Py_BuildValue("KK", (unsigned long long)first, (unsigned long long)second);
        if (!pair || PyTuple_SetItem(all, i, pair)) Py_CLEAR(all);
    }
    return all;
}

static PyObject *batch_in(Flatbuffer *flat) {
    uint64_t message = follow(flat, 0), header = field(flat, message, 2), batch = follow(flat, header);
    int64_t body = scalar(flat, message, 3, 8), rows = scalar(flat, batch, 0, 8);
    uint64_t compression = field(flat, batch, 3);
    int64_t codec = compression ? scalar(flat, follow(flat, compression), 0, 1) : 0;
    flat->failed |= !header || scalar(flat, message, 1, 1) != RECORD_BATCH || codec > 1;
    PyObject *nodes = pairs(flat, field(flat, batch, 1), UINT64_MAX);
    PyObject *buffers = nodes ? pairs(flat, field(flat, batch, 2), (uint64_t)body) : NULL;
    PyObject *found = Py_BuildValue("L(LNNz)", (long long)body, (long long)rows, nodes, buffers,
                                    !compression ? NULL : codec ? "zstd" : "lz4");
    if (!found || !flat->failed) return found;
    Py_DECREF(found);
    Py_RETURN_NONE;
}

PyObject *py_arrow_batch(PyObject *module, PyObject *metadata) {
    Py_buffer view;
    if (PyObject_GetBuffer(metadata, &view, PyBUF_SIMPLE)) return NULL;
    bool has_prefix = view.len >= 8 && !memcmp(view.buf, "\xff\xff\xff\xff", 4);
    Flatbuffer flat = {{(uint8_t *)view.buf + 8 * has_prefix, (size_t)view.len - 8 * has_prefix}, !has_prefix};
    PyObject *found = batch_in(&flat);
    PyBuffer_Release(&view);
    return found;
}
