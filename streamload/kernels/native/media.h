/* The inner loops for pictures and sound. Like those of kernels.h, they know nothing of Python. */
#ifndef STREAMLOAD_MEDIA_H
#define STREAMLOAD_MEDIA_H

#include "kernels.h"

static inline size_t least(size_t one, size_t other) { return one < other ? one : other; }

static inline size_t most(size_t one, size_t other) { return one > other ? one : other; }

static inline bool begins_with(Bytes data, const char *text, size_t size) {
    return data.size >= size && !memcmp(data.data, text, size);
}

typedef struct {
    size_t height, width;
} Size;

typedef struct {
    size_t top, left, height, width;
} Box;

/* scale.c */

enum { PIXEL = 4 }; /* The bytes of a pixel on its way through a scaler, whatever its channels. */

/* A picture is scaled to `scaled`, and `window` is what is kept of that. */
typedef struct {
    Size scaled;
    Box window;
    bool flip;
} Scaling;

/* Pixel i of the result is the sum of `count[i]` pixels from `start + first[i]` on, by the weights from
 * `weights[i * taps]` on, which add up to `1 << bits`. All those pixels lie before `stop`. */
typedef struct {
    size_t *first, *count, taps, start, stop;
    int16_t *weights;
    int bits;
} Filter;

typedef struct {
    size_t height, width, pitch;
    Filter across, down;
    Box needed;    /* The part of the picture that shows in the result. */
    uint8_t *rows; /* Its rows at the result's width. */
} Scaler;

/* It returns false without memory, and needs `close_scaler` even then. */
bool open_scaler(Scaler *scaler, Size from, const Scaling *scaling);
/* Takes the needed part's row `y`, with the row before it. It reads up to `across.taps` pixels past their ends. */
void scale_line(Scaler *scaler, size_t y, const uint8_t *before, const uint8_t *line);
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
bool scale_pixels(const Pixels *pixels, const Scaling *scaling, uint8_t *out);

/* crops.c */

/* The options of an `Image`. `size` and `resize` are 0 where it has none. */
typedef struct {
    Size size;
    size_t resize, views, channels, max_pixels;
    double scale[2], ratio[2];
    int anywhere, flip;
} Framing;

/* One view of a picture. */
typedef struct {
    Box box;
    Scaling scaling;
} Cut;

/* Fills in a cut for each view, of the picture once it is so many times smaller as it returns. 0 is a refusal. */
unsigned choose_cuts(const Framing *framing, Size picture, uint64_t key, Cut *cuts);

/* jpeg_header.c */

enum { UNSTATED, UPRIGHT, UNSURE = 9, CUT_SHORT };

typedef struct {
    Size size;       /* As it is stored, or 0 for a rare kind of JPEG. */
    int orientation; /* EXIF's, from 1 to 8, or one of the above. */
} JpegHeader;

bool is_jpeg(Bytes start, size_t size);
/* What the start of a file says. Pillow judges all that is not plain. */
JpegHeader read_jpeg_header(Bytes start);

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

/* Fills `out` with the planes of a JPEG's views. It returns false for all but a flawless, upright one in grey or RGB. */
bool decode_jpeg(const Libjpeg *library, Bytes file, const Framing *framing, uint64_t key, Bytes out);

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
