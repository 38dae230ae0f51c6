/* Has libjpeg-turbo decode the region that a picture's views need, row by row into a scaler for each.
 *
 * The library is Pillow's, so a build needs no header of it. What this uses of its structures is their beginning, which
 * is the same in all versions of its interface. The library itself tells its version and the size of the whole. */

#include <setjmp.h>
#include <stdlib.h>

#include "media.h"

enum { GREY = 1, RGB = 2, YCBCR = 3, RGBA = 12 };
/* Colours are smoothed between neighbours, so a region's edge is only right with some pixels beyond it. */
enum { MARGIN = 4 };

typedef struct {
    void (*fail)(Decompressor *);
    void (*report)(Decompressor *, int level);
    void *other_functions[3];
    int code, numbers[20];
    void *rest[64];
    jmp_buf escape;
} Errors;

struct Decompressor {
    Errors *errors;
    void *memory, *progress, *client;
    int is_decompressor, state;
    void *source;
    unsigned width, height;
    int components, stored_colors, colors;
    unsigned scale_numerator, scale_denominator;
    double gamma;
    int options[12];
    unsigned out_width, out_height;
    int out_components[2];
    void *rest[256];
};

static void fail(Decompressor *jpeg) { longjmp(jpeg->errors->escape, 1); }

static void report(Decompressor *jpeg, int level) {
    if (level < 0) fail(jpeg); /* It is a warning. */
}

static bool created(const Libjpeg *library, Decompressor *jpeg, int version, int size) {
    if (setjmp(jpeg->errors->escape)) return false;
    library->create(jpeg, version, (size_t)size);
    return true;
}

/* The library refuses a wrong version, and then a wrong size, each time with the number that it expects. */
static bool create(const Libjpeg *library, Decompressor *jpeg) {
    if (created(library, jpeg, 0, 0)) return false;
    int version = jpeg->errors->numbers[0];
    if (created(library, jpeg, version, 0)) return false;
    int size = jpeg->errors->numbers[0];
    return (size_t)size <= sizeof *jpeg && created(library, jpeg, version, size);
}

static void read_line(const Libjpeg *library, Decompressor *jpeg, uint8_t *line) {
    if (library->read(jpeg, &line, 1) != 1) fail(jpeg);
}

/* What one decoding allocates. It lies outside the function that the library may jump out of. */
typedef struct {
    Cut *cuts;
    Scaler *scalers;
    uint8_t *lines;
} Views;

/* Where the part that a view needs lies in the picture. */
static Box needed(const Views *views, size_t view) {
    Box box = views->cuts[view].box, part = views->scalers[view].needed;
    return (Box){box.top + part.top, box.left + part.left, part.height, part.width};
}

static bool read_views(const Libjpeg *library, Decompressor *jpeg, Bytes file, const Framing *framing, uint64_t key, Views *views) {
    library->mem_src(jpeg, file.data, (unsigned long)file.size);
    library->read_header(jpeg, true);
    bool has_colors = jpeg->stored_colors == RGB || jpeg->stored_colors == YCBCR;
    if (jpeg->stored_colors != GREY && (!has_colors || framing->channels == 1)) return false;
    if ((uint64_t)jpeg->height * jpeg->width > framing->max_pixels) return false;
    unsigned shrink = choose_cuts(framing, (Size){jpeg->height, jpeg->width}, key, views->cuts);
    if (!shrink) return false;
    jpeg->colors = RGBA, jpeg->scale_numerator = 1, jpeg->scale_denominator = shrink;
    library->start(jpeg);
    size_t height = jpeg->out_height, whole_width = jpeg->out_width;
    size_t top = height, bottom = 0, first = whole_width, right = 0, taps = 0;
    for (size_t view = 0; view < framing->views; view++) {
        const Cut *cut = &views->cuts[view];
        if (!open_scaler(&views->scalers[view], (Size){cut->box.height, cut->box.width}, &cut->scaling)) return false;
        Box part = needed(views, view);
        top = least(top, part.top), bottom = most(bottom, part.top + part.height);
        first = least(first, part.left), right = most(right, part.left + part.width);
        taps = most(taps, views->scalers[view].across.taps);
    }
    size_t pitch = PIXEL * (whole_width + taps);
    if (jpeg->out_components[1] != PIXEL || bottom > height || right > whole_width || !(views->lines = calloc(2, pitch))) return false;

    unsigned left = (unsigned)(first - least(first, MARGIN)), width = (unsigned)least(right + MARGIN, whole_width) - left;
    library->crop(jpeg, &left, &width); /* It moves `left` back to where a block begins. */
    if (top) library->skip(jpeg, (unsigned)top);
    for (size_t y = top; y < bottom; y++) {
        uint8_t *line = views->lines + y % 2 * pitch, *before = views->lines + (y + 1) % 2 * pitch;
        read_line(library, jpeg, line);
        for (size_t view = 0; view < framing->views; view++) {
            Box part = needed(views, view);
            size_t start = PIXEL * (part.left - left);
            if (y >= part.top && y < part.top + part.height) scale_line(&views->scalers[view], y - part.top, before + start, line + start);
        }
    }
    /* Damage within the region often shows only at the file's end. A skip to the very end would not look there. */
    if (height - bottom > 1) library->skip(jpeg, (unsigned)(height - bottom - 1));
    if (height > bottom) read_line(library, jpeg, views->lines);
    return library->finish(jpeg);
}

static bool try_views(const Libjpeg *library, Decompressor *jpeg, Bytes file, const Framing *framing, uint64_t key, Views *views) {
    if (setjmp(jpeg->errors->escape)) return false;
    return views->cuts && views->scalers && read_views(library, jpeg, file, framing, key, views);
}

bool decode_jpeg(const Libjpeg *library, Bytes file, const Framing *framing, uint64_t key, Bytes out) {
    if (read_jpeg_header(file).orientation > UPRIGHT) return false;
    Errors errors;
    Decompressor jpeg = {.errors = library->std_error(&errors)};
    errors.fail = fail, errors.report = report;
    if (!create(library, &jpeg)) return false;
    Views views = {calloc(framing->views, sizeof(Cut)), calloc(framing->views, sizeof(Scaler)), NULL};
    size_t size = out.size / framing->views;
    bool decoded = try_views(library, &jpeg, file, framing, key, &views) &&
                   size == framing->channels * views.scalers->height * views.scalers->width;
    for (size_t view = 0; views.scalers && view < framing->views; view++) {
        if (decoded) write_planes(&views.scalers[view], framing->channels, out.data + view * size);
        close_scaler(&views.scalers[view]);
    }
    free(views.cuts), free(views.scalers), free(views.lines);
    library->destroy(&jpeg);
    return decoded;
}
