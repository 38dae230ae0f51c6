/* The module's functions for pictures and sound. `../_native.pyi` documents them. */

#include <stdlib.h>

#include "borrow.h"
#include "media.h"

/* Sizes are parsed straight into `size_t`, where a negative one is out of every range. */
enum { LARGEST_SIDE = 1 << 24, FIRST_READ = 1 << 12, LARGEST_HEADER = 1 << 24 };

static bool is_size(Size size) { return size.height && size.width && size.height <= LARGEST_SIDE && size.width <= LARGEST_SIDE; }

static bool are_channels(size_t count) { return count == 1 || count == 3 || count == PIXEL; }

/* Copies a library's table of functions, which Python has as bytes. */
static void borrow_table(Borrowed *borrowed, PyObject *addresses, void *table, size_t size) {
    Bytes given = borrow(borrowed, addresses, PyBUF_SIMPLE);
    require(borrowed, given.size == size, "the library has other functions");
    if (!borrowed->failed) memcpy(table, given.data, size);
}

PyObject *py_scale(PyObject *module, PyObject *args) {
    PyObject *picture, *out;
    Size scaled_to;
    Box window;
    int flip;
    if (!PyArg_ParseTuple(args, "O(nn)(nnnn)pO", &picture, &scaled_to.height, &scaled_to.width, &window.top, &window.left,
                          &window.height, &window.width, &flip, &out))
        return NULL;
    Borrowed borrowed = room_for(2);
    bool scaled = true;
    Bytes source = borrow(&borrowed, picture, PyBUF_STRIDES), target = borrow(&borrowed, out, PyBUF_WRITABLE);
    const Py_buffer *view = borrowed.views;
    require(&borrowed, source.data && view->ndim == 3 && view->itemsize == 1, "the picture is not of bytes in three axes");
    if (!borrowed.failed) {
        Pixels pixels = {source.data, {(size_t)view->shape[0], (size_t)view->shape[1]}, (size_t)view->shape[2],
                         view->strides[0], view->strides[1]};
        Size size = {window.height, window.width};
        Scaling scaling = {scaled_to, window, flip};
        bool fits = is_size(size) && is_size(scaled_to) && is_size(pixels.size) && are_channels(pixels.channels) &&
                    window.top < scaled_to.height && size.height <= scaled_to.height - window.top &&
                    window.left < scaled_to.width && size.width <= scaled_to.width - window.left;
        require(&borrowed, fits && target.size == pixels.channels * size.height * size.width, "a size is out of range");
        require(&borrowed, pixels.channels == 1 || view->strides[2] == 1, "the channels lie apart");
        if (!borrowed.failed) WITHOUT_THE_GIL(source.size + target.size, scaled = scale_pixels(&pixels, &scaling, target.data));
    }
    return !give_back(&borrowed) ? NULL : scaled ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

/* An encoded file, in memory or on disk. */
typedef struct {
    Bytes data;
    const char *path;
    Bytes out;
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

static Size upright_size(const Encoded *file) {
    JpegHeader header = file->path ? (JpegHeader){.orientation = CUT_SHORT} : read_jpeg_header(file->data);
    for (size_t size = FIRST_READ; file->path && header.orientation == CUT_SHORT && size <= LARGEST_HEADER; size *= 8) {
        Bytes start = read_start(file->path, size);
        header = read_jpeg_header(start);
        free(start.data);
    }
    if (!is_size(header.size)) return (Size){0, 0};
    return header.orientation > 4 ? (Size){header.size.width, header.size.height} : header.size;
}

PyObject *py_jpeg_shapes(PyObject *module, PyObject *args) {
    PyObject *files, *found = NULL;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &files)) return NULL;
    size_t count = (size_t)PyTuple_Size(files);
    Borrowed borrowed = room_for(1 + count);
    Encoded *jpegs = borrow_files(&borrowed, files);
    Size *sizes = allocate(&borrowed, count, sizeof(Size));
    if (!borrowed.failed) WITHOUT_THE_GIL(WORTH_THE_GIL, for (size_t i = 0; i < count; i++) sizes[i] = upright_size(&jpegs[i]));
    if (give_back(&borrowed)) found = PyList_New(0);
    for (Size *each = sizes; found && each < sizes + count; each++)
        if (!append_new(found, each->height ? Py_BuildValue("nn", each->height, each->width) : Py_NewRef(Py_None))) Py_CLEAR(found);
    PyMem_Free(jpegs);
    PyMem_Free(sizes);
    return found;
}

static void decode_jpegs(const Libjpeg *library, Encoded *jpegs, size_t count, const Framing *framing, Bytes keys) {
    for (size_t i = 0; i < count; i++) {
        if (!jpegs[i].out.size) continue;
        Bytes file = jpegs[i].path ? read_if(jpegs[i].path, is_jpeg) : jpegs[i].data;
        jpegs[i].decoded = decode_jpeg(library, file, framing, (uint64_t)load_int64(keys.data, i), jpegs[i].out);
        if (jpegs[i].path) free(file.data);
    }
}

PyObject *py_decode_jpegs(PyObject *module, PyObject *args) {
    PyObject *addresses, *files, *key_array, *outs, *left = NULL;
    Framing framing;
    if (!PyArg_ParseTuple(args, "OO!O((nn)nnnn(dd)(dd)pp)O!", &addresses, &PyTuple_Type, &files, &key_array, &framing.size.height,
                          &framing.size.width, &framing.resize, &framing.views, &framing.channels, &framing.max_pixels,
                          &framing.scale[0], &framing.scale[1], &framing.ratio[0], &framing.ratio[1], &framing.anywhere,
                          &framing.flip, &PyTuple_Type, &outs))
        return NULL;
    size_t count = (size_t)PyTuple_Size(files);
    Borrowed borrowed = room_for(2 + 2 * count);
    Libjpeg library;
    borrow_table(&borrowed, addresses, &library, sizeof library);
    Bytes keys = borrow(&borrowed, key_array, PyBUF_SIMPLE);
    require(&borrowed, keys.size == 8 * count && (!framing.size.height || is_size(framing.size)) && framing.resize <= LARGEST_SIDE &&
                           framing.views && are_channels(framing.channels), "a size is out of range");
    Encoded *jpegs = borrow_files(&borrowed, files);
    for (size_t i = 0; i < count && !borrowed.failed; i++)
        jpegs[i].out = borrow(&borrowed, PyTuple_GetItem(outs, (Py_ssize_t)i), PyBUF_WRITABLE);
    if (!borrowed.failed) WITHOUT_THE_GIL(WORTH_THE_GIL, decode_jpegs(&library, jpegs, count, &framing, keys));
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
