/* The module's functions for pictures and sound. `../_native.pyi` documents them. */

#include <stdlib.h>

#include "borrow.h"
#include "media.h"

enum { LARGEST_SIDE = 1 << 24 };

static bool is_size(Py_ssize_t height, Py_ssize_t width) {
    return height > 0 && width > 0 && height <= LARGEST_SIDE && width <= LARGEST_SIDE;
}

static bool are_channels(Py_ssize_t count) { return count == 1 || count == 3 || count == PIXEL; }

/* Copies a library's table of functions, which Python has as bytes. */
static void borrow_table(Borrowed *borrowed, PyObject *addresses, void *table, size_t size) {
    Bytes given = borrow(borrowed, addresses, PyBUF_SIMPLE);
    require(borrowed, given.size == size, "the library has other functions");
    if (!borrowed->failed) memcpy(table, given.data, size);
}

PyObject *py_scale(PyObject *module, PyObject *args) {
    PyObject *picture, *out;
    Py_ssize_t height, width;
    int flip;
    if (!PyArg_ParseTuple(args, "O(nn)pO", &picture, &height, &width, &flip, &out)) return NULL;
    Borrowed borrowed = room_for(2);
    bool scaled = true;
    Bytes source = borrow(&borrowed, picture, PyBUF_STRIDES), target = borrow(&borrowed, out, PyBUF_WRITABLE);
    const Py_buffer *view = borrowed.views;
    require(&borrowed, source.data && view->ndim == 3 && view->itemsize == 1, "the picture is not of bytes in three axes");
    if (!borrowed.failed) {
        Pixels pixels = {source.data, {(size_t)view->shape[0], (size_t)view->shape[1]}, (size_t)view->shape[2],
                         view->strides[0], view->strides[1]};
        Size size = {(size_t)height, (size_t)width};
        bool fits = is_size(height, width) && is_size(view->shape[0], view->shape[1]) && are_channels(view->shape[2]);
        require(&borrowed, fits && target.size == pixels.channels * size.height * size.width, "a size is out of range");
        require(&borrowed, pixels.channels == 1 || view->strides[2] == 1, "the channels lie apart");
        if (!borrowed.failed) WITHOUT_THE_GIL(source.size + target.size, scaled = scale_pixels(&pixels, size, flip, target.data));
    }
    return !give_back(&borrowed) ? NULL : scaled ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

typedef struct {
    Bytes data;
    const char *path;
    bool decoded;
} Jpeg;

static void decode_each(const Libjpeg *library, Jpeg *jpegs, size_t count, const Framing *framing, Bytes keys, Bytes out) {
    for (size_t i = 0; i < count; i++) {
        Bytes file = jpegs[i].path ? read_if_jpeg(jpegs[i].path) : jpegs[i].data;
        jpegs[i].decoded = decode_jpeg(library, file, framing, (uint64_t)load_int64(keys.data, i), out.data + out.size / count * i);
        if (jpegs[i].path) free(file.data);
    }
}

PyObject *py_decode_jpegs(PyObject *module, PyObject *args) {
    PyObject *addresses, *files, *key_array, *out, *left = NULL;
    Py_ssize_t channels, height, width, max_pixels;
    int random, flip;
    if (!PyArg_ParseTuple(args, "OO!O(nnn)ppnO", &addresses, &PyTuple_Type, &files, &key_array, &channels, &height, &width,
                          &random, &flip, &max_pixels, &out))
        return NULL;
    size_t count = (size_t)PyTuple_Size(files);
    Framing framing = {{(size_t)height, (size_t)width}, (size_t)channels, (size_t)max_pixels, random, flip};
    Borrowed borrowed = room_for(3 + count);
    Libjpeg library;
    borrow_table(&borrowed, addresses, &library, sizeof library);
    Bytes keys = borrow(&borrowed, key_array, PyBUF_SIMPLE), target = borrow(&borrowed, out, PyBUF_WRITABLE);
    require(&borrowed, count && keys.size == 8 * count && is_size(height, width) && are_channels(channels) &&
                           target.size / count == (size_t)(channels * height * width), "a size is out of range");
    Jpeg *jpegs = allocate(&borrowed, count, sizeof(Jpeg));
    for (size_t i = 0; i < count && !borrowed.failed; i++) {
        PyObject *file = PyTuple_GetItem(files, (Py_ssize_t)i);
        if (PyTuple_Check(file)) borrowed.failed = !PyArg_ParseTuple(file, "y", &jpegs[i].path);
        else jpegs[i].data = borrow(&borrowed, file, PyBUF_SIMPLE);
    }
    if (!borrowed.failed) WITHOUT_THE_GIL(WORTH_THE_GIL, decode_each(&library, jpegs, count, &framing, keys, target));
    if (give_back(&borrowed)) left = PyList_New(0);
    for (size_t i = 0; left && i < count; i++)
        if (!jpegs[i].decoded && !append_new(left, PyLong_FromSize_t(i))) Py_CLEAR(left);
    PyMem_Free(jpegs);
    return left;
}

PyObject *py_decode_sound(PyObject *module, PyObject *args) {
    PyObject *addresses, *file, *out;
    if (!PyArg_ParseTuple(args, "OOO", &addresses, &file, &out)) return NULL;
    Borrowed borrowed = room_for(3);
    Libsndfile library;
    borrow_table(&borrowed, addresses, &library, sizeof library);
    Bytes data = borrow(&borrowed, file, PyBUF_SIMPLE), target = borrow(&borrowed, out, PyBUF_WRITABLE);
    Sound sound;
    bool decoded = false;
    if (!borrowed.failed) WITHOUT_THE_GIL(WORTH_THE_GIL, decoded = decode_sound(&library, data, target, &sound));
    if (!give_back(&borrowed)) return NULL;
    return decoded ? Py_BuildValue("Liiy", (long long)sound.frames, sound.channels, sound.rate, sound.log) : Py_NewRef(Py_None);
}
