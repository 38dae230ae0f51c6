/* The inner loops for pictures and sound. Like those of kernels.h, they know nothing of Python. */
#ifndef STREAMLOAD_MEDIA_H
#define STREAMLOAD_MEDIA_H

#include "kernels.h"

static inline size_t least(size_t one, size_t other) { return one < other ? one : other; }

static inline bool begins_with(Bytes data, const char *text, size_t size) {
    return data.size >= size && !memcmp(data.data, text, size);
}

typedef struct {
    size_t height, width;
} Size;

/* scale.c */

enum { PIXEL = 4 }; /* The bytes of a pixel on its way through a scaler, whatever its channels. */

/* Pixel i of the result is the sum of `count[i]` pixels from `first[i]` on, by the weights from `weights[i * taps]` on,
 * which add up to `1 << bits`. */
typedef struct {
    size_t *first, *count, taps;
    int16_t *weights;
    int bits;
} Filter;

typedef struct {
    size_t height, width, pitch;
    Filter across, down;
    uint8_t *lines[2]; /* The caller puts two rows of the picture here, */
    uint8_t *rows;     /* and they come here at the result's width. */
} Scaler;

/* Makes lines of `line_width` pixels. It returns false without memory, and needs `close_scaler` even then. */
bool open_scaler(Scaler *scaler, Size from, Size to, bool flip, size_t line_width);
/* Takes the lines, from their pixel `left` on, as the picture's even `row` and the next. */
void scale_lines(Scaler *scaler, size_t row, size_t left);
/* Once it has had all rows, fills `[channels, height, width]`. */
void write_planes(const Scaler *scaler, size_t channels, uint8_t *out);
void close_scaler(Scaler *scaler);

/* A view of a picture of 1, 3 or 4 channels, with the bytes from one row, and from one pixel, to the next. */
typedef struct {
    const uint8_t *first;
    Size size;
    size_t channels;
    ptrdiff_t down, across;
} Pixels;

/* All of the above for a picture that is in memory. */
bool scale_pixels(const Pixels *pixels, Size to, bool flip, uint8_t *out);

/* crops.c */

typedef struct {
    size_t top, left, height, width;
} Box;

/* The options of an `Image`. */
typedef struct {
    Size size;
    size_t channels, max_pixels;
    bool random, flip;
} Framing;

/* What is kept of a picture: a box of it once it is `shrink` times smaller. */
typedef struct {
    Box box;
    unsigned shrink;
    bool flip;
} Cut;

Cut choose_cut(const Framing *framing, Size picture, uint64_t key);

/* jpeg.c */

/* The functions of a libjpeg-turbo that is loaded already, in the order of `media/libraries.py`. */
typedef struct Decompressor Decompressor;
typedef struct {
    void *(*std_error)(void *errors);
    void (*create)(Decompressor *, int version, size_t size);
    void (*mem_src)(Decompressor *, const uint8_t *data, unsigned long size);
    int (*read_header)(Decompressor *, int needs_image);
    int (*start)(Decompressor *);
    void (*crop)(Decompressor *, unsigned *left, unsigned *width);
    unsigned (*skip)(Decompressor *, unsigned rows);
    unsigned (*read)(Decompressor *, uint8_t **rows, unsigned count);
    int (*finish)(Decompressor *);
    void (*destroy)(Decompressor *);
} Libjpeg;

bool is_jpeg(Bytes start, size_t size);
/* Fills `out` with the planes of a JPEG's crop. It returns false for all but a flawless, upright one in grey or RGB. */
bool decode_jpeg(const Libjpeg *library, Bytes file, const Framing *framing, uint64_t key, uint8_t *out);

/* sound.c */

/* The functions of a libsndfile that is loaded already, in the order of `media/libraries.py`. */
typedef struct {
    void *(*open_virtual)(void *calls, int mode, void *info, void *file);
    int64_t (*readf_float)(void *sound, float *out, int64_t frames);
    int (*error)(void *sound);
    int (*command)(void *sound, int command, void *data, int size);
    int (*close)(void *sound);
} Libsndfile;

typedef struct {
    int64_t frames;
    int rate, channels;
    char log[2048];
} Sound;

bool is_short_sound(Bytes start, size_t size);
/* Fills `out` with all of a short flac or wav file as float32, unless it has any flaw. */
typedef enum { REFUSED, DECODED, NO_ROOM } Outcome;
Outcome decode_sound(const Libsndfile *library, Bytes file, Bytes out, Sound *sound);

#endif
