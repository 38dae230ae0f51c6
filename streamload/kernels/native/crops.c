/* Chooses what is kept of a picture. `media/crops.py` has the same rules with their reasons, and a test holds the two to
 * the same pixels. `rint` rounds halves as Python's `round` does. */

#include <math.h>

#include "media.h"

enum { DOWN, ACROSS, FLIP, FIRST_ATTEMPT = 4, ATTEMPTS = 10 };
static const double AREAS[] = {0.08, 1.0}, RATIOS[] = {3.0 / 4, 4.0 / 3}, OVERSAMPLING = 1.5, FEWEST_PIXELS = 128;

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

static Box random_box(Size picture, uint64_t key) {
    double height = (double)picture.height, width = (double)picture.width;
    for (unsigned place = FIRST_ATTEMPT; place < FIRST_ATTEMPT + 2 * ATTEMPTS; place += 2) {
        double area = height * width * (AREAS[0] + draw(key, place) * (AREAS[1] - AREAS[0]));
        double ratio = RATIOS[0] * pow(RATIOS[1] / RATIOS[0], draw(key, place + 1));
        double high = rint(sqrt(area / ratio)), wide = rint(sqrt(area * ratio));
        if (0 < high && high <= height && 0 < wide && wide <= width)
            return (Box){(size_t)(draw(key, DOWN) * (height - high + 1)), (size_t)(draw(key, ACROSS) * (width - wide + 1)),
                         (size_t)high, (size_t)wide};
    }
    return middle(picture, fmin(fmax(width / height, RATIOS[0]), RATIOS[1]));
}

static bool has_spare_pixels(size_t own, size_t side, unsigned shrink) {
    return shrink <= (double)own / fmax(OVERSAMPLING * (double)side, FEWEST_PIXELS);
}

static void shrink_span(size_t *start, size_t *length, unsigned shrink) {
    size_t stop = (size_t)rint((double)(*start + *length) / shrink);
    *start = (size_t)rint((double)*start / shrink), *length = stop - *start;
}

Cut choose_cut(const Framing *framing, Size picture, uint64_t key) {
    Size size = framing->size;
    Box box = framing->random ? random_box(picture, key) : middle(picture, (double)size.width / (double)size.height);
    unsigned shrink = 8;
    while (shrink > 1 && !(has_spare_pixels(box.height, size.height, shrink) && has_spare_pixels(box.width, size.width, shrink)))
        shrink /= 2;
    shrink_span(&box.top, &box.height, shrink);
    shrink_span(&box.left, &box.width, shrink);
    return (Cut){box, shrink, framing->flip && draw(key, FLIP) < 0.5};
}
