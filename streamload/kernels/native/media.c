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

/* An encoded file, in memory or on disk. */
typedef struct {
    Bytes data;
    const char *path;
    bool decoded;
} Encoded;

/* The caller frees them with `PyMem_Free`. */
static Encoded *borrow_files(Borrowed *borrowed, PyObject *files) {
    Encoded *all = allocate(borrowed, (size_t)PyTuple_Size(files), sizeof(Encoded));
    for (Py_ssize_t i = 0; i < PyTuple_Size(files) && !borrowed->failed; i++) {
        PyObject *file = PyTuple_GetItem(files, i);
        if (PyTuple_Check(file)) borrowed->failed = !PyArg_ParseTuple(file, "y", &all[i].path);
        else all[i].data = borrow(borrowed, file, PyBUF_SIMPLE);
    }
    return all;
}

static void decode_jpegs(const Libjpeg *library, Encoded *jpegs, size_t count, const Framing *framing, Bytes keys, Bytes out) {
    for (size_t i = 0; i < count; i++) {
        Bytes file = jpegs[i].path ? read_if(jpegs[i].path, is_jpeg) : jpegs[i].data;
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
    Encoded *jpegs = borrow_files(&borrowed, files);
    if (!borrowed.failed) WITHOUT_THE_GIL(WORTH_THE_GIL, decode_jpegs(&library, jpegs, count, &framing, keys, target));
    if (give_back(&borrowed)) left = PyList_New(0);
    for (size_t i = 0; left && i < count; i++)
        if (!jpegs[i].decoded && !append_new(left, PyLong_FromSize_t(i))) Py_CLEAR(left);
    PyMem_Free(jpegs);
    return left;
}

/* It returns how many it has dealt with, which is at least one. */
static size_t decode_sounds(const Libsndfile *library, const Encoded *files, size_t count, Bytes out, Sound *sounds) {
    for (size_t i = 0; i < count; i++) {
        Bytes file = files[i].path ? read_if(files[i].path, is_short_sound) : files[i].data;
        Outcome outcome = decode_sound(library, file, out, &sounds[i]);
        if (files[i].path) free(file.data);
        if (outcome == NO_ROOM && i) return i;
        size_t size = (size_t)sounds[i].frames * (size_t)sounds[i].channels * sizeof(float);
        out = (Bytes){out.data + size, out.size - size};
    }
    return count;
}

PyObject *py_decode_sounds(PyObject *module, PyObject *args) {
    PyObject *addresses, *files, *out, *found = NULL;
    if (!PyArg_ParseTuple(args, "OO!O", &addresses, &PyTuple_Type, &files, &out)) return NULL;
    size_t count = (size_t)PyTuple_Size(files);
    Borrowed borrowed = room_for(2 + count);
    Libsndfile library;
    borrow_table(&borrowed, addresses, &library, sizeof library);
    Bytes target = borrow(&borrowed, out, PyBUF_WRITABLE);
    require(&borrowed, count && target.data && (size_t)target.data % sizeof(float) == 0, "there is no file, or no target");
    Encoded *encoded = borrow_files(&borrowed, files);
    Sound *sounds = allocate(&borrowed, count, sizeof(Sound));
    if (!borrowed.failed) WITHOUT_THE_GIL(WORTH_THE_GIL, count = decode_sounds(&library, encoded, count, target, sounds));
    if (give_back(&borrowed)) found = PyList_New(0);
    for (Sound *each = sounds; found && each < sounds + count; each++)
        if (!append_new(found, Py_BuildValue("Liiy", (long long)each->frames, each->channels, each->rate, each->log))) Py_CLEAR(found);
    PyMem_Free(encoded);
    PyMem_Free(sounds);
    return found;
}
