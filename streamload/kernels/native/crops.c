/* Chooses what is kept of a picture. `media/crops.py` has the same rules with their reasons, and a test holds the two to
 * the same pixels. `rint` rounds halves as Python's `round` does. */

#include <math.h>

#include "media.h"

enum { DOWN, ACROSS, FLIP, FIRST_ATTEMPT = 4, ATTEMPTS = 10 };
static const double OVERSAMPLING = 1.5, FEWEST_PIXELS = 128;

static double draw(uint64_t key, unsigned place) {
    uint64_t bits = key + (place + 1) * 0x9E3779B97F4A7C15u;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return (double)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

static Box middle(Size picture, double ratio) {
    size_t high = (size_t)fmax(1, fmin((double)picture.height, rint((double)picture.width / ratio)));
    size_t wide = (size_t)fmax(1, fmin((double)picture.width, rint((double)picture.height * ratio)));
    return (Box){(picture.height - high) / 2, (picture.width - wide) / 2, high, wide};
}

static Box anywhere(Size picture, Size size, uint64_t key) {
    return (Box){(size_t)(draw(key, DOWN) * (double)(picture.height - size.height + 1)),
                 (size_t)(draw(key, ACROSS) * (double)(picture.width - size.width + 1)), size.height, size.width};
}

static Box random_box(Size picture, const double *scale, const double *ratios, uint64_t key) {
    double height = (double)picture.height, width = (double)picture.width;
    for (unsigned place = FIRST_ATTEMPT; place < FIRST_ATTEMPT + 2 * ATTEMPTS; place += 2) {
        double area = height * width * (scale[0] + draw(key, place) * (scale[1] - scale[0]));
        double ratio = ratios[0] * pow(ratios[1] / ratios[0], draw(key, place + 1));
        double high = rint(sqrt(area / ratio)), wide = rint(sqrt(area * ratio));
        if (0 < high && high <= height && 0 < wide && wide <= width) return anywhere(picture, (Size){(size_t)high, (size_t)wide}, key);
    }
    return middle(picture, fmin(fmax(width / height, ratios[0]), ratios[1]));
}

static Cut choose_cut(const Framing *framing, Size picture, Size scaled, uint64_t key) {
    Size size = framing->size;
    Box box = {0, 0, picture.height, picture.width}, window = {0, 0, scaled.height, scaled.width};
    if (size.height && framing->resize) {
        double down = (double)(scaled.height - size.height), across = (double)(scaled.width - size.width);
        Box centred = {(size_t)rint(down / 2), (size_t)rint(across / 2), size.height, size.width};
        window = framing->anywhere ? anywhere(scaled, size, key) : centred;
    } else if (size.height) {
        box = framing->anywhere ? random_box(picture, framing->scale, framing->ratio, key)
                                : middle(picture, (double)size.width / (double)size.height);
    }
    return (Cut){box, {scaled, window, framing->flip && draw(key, FLIP) < 0.5}};
}

static bool has_spare_pixels(size_t own, size_t side, unsigned shrink) {
    return shrink <= (double)own / fmax(OVERSAMPLING * (double)side, FEWEST_PIXELS);
}

static void shrink_span(size_t *start, size_t *length, unsigned shrink) {
    size_t stop = (size_t)rint((double)(*start + *length) / shrink);
    *start = (size_t)rint((double)*start / shrink), *length = stop - *start;
}

unsigned choose_cuts(const Framing *framing, Size picture, uint64_t key, Cut *cuts) {
    Size size = framing->size, scaled = size.height ? size : picture;
    size_t resize = framing->resize, shorter = least(picture.height, picture.width);
    if (resize) scaled = (Size){picture.height * resize / shorter, picture.width * resize / shorter};
    bool too_large = (double)scaled.height * (double)scaled.width > (double)framing->max_pixels;
    if (resize && (too_large || scaled.height < size.height || scaled.width < size.width)) return 0;
    unsigned shrink = resize ? 1 : 8;
    for (size_t view = 0; view < framing->views; view++) {
        Box box = (cuts[view] = choose_cut(framing, picture, scaled, key + view)).box;
        while (shrink > 1 && !(has_spare_pixels(box.height, scaled.height, shrink) && has_spare_pixels(box.width, scaled.width, shrink)))
            shrink /= 2;
    }
    for (Cut *cut = cuts; cut < cuts + framing->views; cut++) {
        shrink_span(&cut->box.top, &cut->box.height, shrink);
        shrink_span(&cut->box.left, &cut->box.width, shrink);
    }
    return shrink;
}
