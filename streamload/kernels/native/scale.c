/* Scales a picture with an antialiased bilinear filter: along the rows as they arrive, and then down the columns into
 * planes. The weights have 15 bits and each pass rounds to bytes, as in torch, so the two give the same levels. */

#include <math.h>
#include <stdlib.h>

#include "media.h"

/* The vector loops take so many taps, and so many pixels of the result, at a time. */
enum { TAP_GROUP = 4, PIXEL_GROUP = 8 };

static size_t round_up(size_t count, size_t multiple) { return (count + multiple - 1) / multiple * multiple; }

/* Gives `kept` of the `to` pixels, after the first `skipped`. */
static bool make_filter(Filter *filter, size_t from, size_t to, size_t skipped, size_t kept, bool reversed) {
    double scale = (double)from / (double)to, reach = scale > 1 ? scale : 1, slope = 1 / reach, largest = 0;
    size_t taps = filter->taps = round_up((size_t)ceil(2 * reach), TAP_GROUP), room = round_up(kept, PIXEL_GROUP);
    filter->first = calloc(room, sizeof(size_t)), filter->count = calloc(room, sizeof(size_t));
    filter->weights = calloc(room * taps, sizeof(int16_t));
    double *exact = calloc((kept + 1) * taps, sizeof(double));
    bool made = filter->first && filter->count && filter->weights && exact;
    for (size_t i = 0; made && i < to; i++) { /* Those that are not kept bear on the precision too. */
        double middle = scale * ((double)i + 0.5), total = 0;
        size_t place = i < skipped || i >= skipped + kept ? kept : reversed ? skipped + kept - 1 - i : i - skipped;
        size_t first = (size_t)fmax(0, middle - reach + 0.5);
        size_t count = least(least((size_t)(middle + reach + 0.5), from) - first, taps);
        double *own = exact + place * taps;
        for (size_t j = 0; j < count; j++) {
            double weight = 1 - fabs(((double)(first + j) - middle + 0.5) * slope);
            total += own[j] = weight > 0 ? weight : 0;
        }
        for (size_t j = 0; j < count; j++)
            if ((own[j] /= total) > largest) largest = own[j];
        if (i == skipped) filter->start = first;
        if (place < kept) filter->first[place] = first - filter->start, filter->count[place] = count, filter->stop = first + count;
    }
    for (filter->bits = 1; filter->bits < 22 && 0.5 + largest * (2 << filter->bits) < 1 << 15;) filter->bits++;
    for (size_t i = 0; made && i < kept * taps; i++) filter->weights[i] = (int16_t)(0.5 + exact[i] * (1 << filter->bits));
    free(exact);
    return made;
}

static inline uint8_t level(int32_t sum, int bits) { return (uint8_t)(sum >> bits > 255 ? 255 : sum >> bits); }

static void plain_across(const Filter *filter, size_t width, const uint8_t *const rows[2], uint8_t *const out[2]) {
    for (int row = 0; row < 2; row++)
        for (size_t x = 0; x < width; x++) {
            const uint8_t *pixel = rows[row] + PIXEL * filter->first[x];
            int32_t half = 1 << (filter->bits - 1), sums[PIXEL] = {half, half, half, half};
            for (size_t j = 0; j < filter->count[x]; j++)
                for (int c = 0; c < PIXEL; c++) sums[c] += filter->weights[x * filter->taps + j] * pixel[PIXEL * j + c];
            for (int c = 0; c < PIXEL; c++) out[row][PIXEL * x + c] = level(sums[c], filter->bits);
        }
}

/* Gives `PIXEL_GROUP` pixels of the result's row `y`, channel after channel. */
static inline void plain_down(const Scaler *scaler, size_t y, size_t x, uint8_t *out) {
    const Filter *filter = &scaler->down;
    const uint8_t *row = scaler->rows + filter->first[y] * scaler->pitch + PIXEL * x;
    int32_t sums[PIXEL * PIXEL_GROUP] = {0};
    for (size_t j = 0; j < filter->count[y]; j++, row += scaler->pitch)
        for (int i = 0; i < PIXEL * PIXEL_GROUP; i++) sums[i] += filter->weights[y * filter->taps + j] * row[i];
    for (int i = 0; i < PIXEL * PIXEL_GROUP; i++)
        out[i % PIXEL * PIXEL_GROUP + i / PIXEL] = level(sums[i] + (1 << (filter->bits - 1)), filter->bits);
}

#define FILL_PLANES(down)                                                                            \
    for (size_t y = 0, height = scaler->height, width = scaler->width; y < height; y++)              \
        for (size_t x = 0; x < width; x += PIXEL_GROUP) {                                            \
            uint8_t group[PIXEL * PIXEL_GROUP], *place = out + y * width + x;                        \
            down(scaler, y, x, group);                                                               \
            for (size_t c = 0; c < channels; c++, place += height * width)                           \
                if (x + PIXEL_GROUP <= width) memcpy(place, group + c * PIXEL_GROUP, PIXEL_GROUP);   \
                else memcpy(place, group + c * PIXEL_GROUP, width - x);                              \
        }

#if defined(__x86_64__) && defined(__GNUC__) && !defined(STREAMLOAD_PLAIN_C)

#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

AVX2 static inline __m256i two_weights(const int16_t *weights) {
    int32_t pair;
    memcpy(&pair, weights, sizeof pair);
    return _mm256_set1_epi32(pair);
}

/* Each half of a vector serves one of the two rows. */
AVX2 static void avx2_across(const Filter *filter, size_t width, const uint8_t *const rows[2], uint8_t *const out[2]) {
    const __m256i early = BOTH_HALVES(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1);
    const __m256i late = BOTH_HALVES(8, -1, 12, -1, 9, -1, 13, -1, 10, -1, 14, -1, 11, -1, 15, -1);
    const __m128i bits = _mm_cvtsi32_si128(filter->bits);
    const __m256i half = _mm256_set1_epi32(1 << (filter->bits - 1));
    const size_t taps = filter->taps, *first = filter->first;
    const int16_t *weights = filter->weights;
    const uint8_t *upper = rows[0], *lower = rows[1];
    for (size_t x = 0; x < width; x += 4) {
        __m256i sums[4] = {half, half, half, half};
        for (size_t j = 0; j < taps; j += TAP_GROUP)
            for (size_t i = 0; i < 4; i++) {
                size_t at = PIXEL * (first[x + i] + j);
                const int16_t *own = weights + (x + i) * taps + j;
                __m256i pixels = _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((void *)(upper + at))),
                                                         _mm_loadu_si128((void *)(lower + at)), 1);
                sums[i] = _mm256_add_epi32(sums[i], _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, early), two_weights(own)));
                sums[i] = _mm256_add_epi32(sums[i], _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, late), two_weights(own + 2)));
            }
        for (int i = 0; i < 4; i++) sums[i] = _mm256_sra_epi32(sums[i], bits);
        __m256i levels = _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
        _mm_storeu_si128((void *)(out[0] + PIXEL * x), _mm256_castsi256_si128(levels));
        _mm_storeu_si128((void *)(out[1] + PIXEL * x), _mm256_extracti128_si256(levels, 1));
    }
}

AVX2 static inline void avx2_down(const Scaler *scaler, size_t y, size_t x, uint8_t *out) {
    const Filter *filter = &scaler->down;
    const uint8_t *row = scaler->rows + filter->first[y] * scaler->pitch + PIXEL * x;
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (filter->bits - 1));
    __m256i sums[4] = {half, half, half, half};
    for (size_t j = 0; j < filter->count[y]; j += 2, row += 2 * scaler->pitch) {
        __m256i upper = _mm256_loadu_si256((void *)row), lower = _mm256_loadu_si256((void *)(row + scaler->pitch));
        __m256i pairs[2] = {_mm256_unpacklo_epi8(upper, lower), _mm256_unpackhi_epi8(upper, lower)};
        __m256i weights = two_weights(filter->weights + y * filter->taps + j);
        for (int i = 0; i < 4; i++) {
            __m256i wide = i % 2 ? _mm256_unpackhi_epi8(pairs[i / 2], zero) : _mm256_unpacklo_epi8(pairs[i / 2], zero);
            sums[i] = _mm256_add_epi32(sums[i], _mm256_madd_epi16(wide, weights));
        }
    }
    for (int i = 0; i < 4; i++) sums[i] = _mm256_sra_epi32(sums[i], _mm_cvtsi32_si128(filter->bits));
    __m256i levels = _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
    levels = _mm256_shuffle_epi8(levels, BOTH_HALVES(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    _mm256_storeu_si256((void *)out, _mm256_permutevar8x32_epi32(levels, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

AVX2 static void avx2_planes(const Scaler *restrict scaler, size_t channels, uint8_t *restrict out) { FILL_PLANES(avx2_down) }

#define FASTEST(name) (__builtin_cpu_supports("avx2") ? avx2_##name : plain_##name)
#else
#define FASTEST(name) plain_##name
#endif

static void plain_planes(const Scaler *restrict scaler, size_t channels, uint8_t *restrict out) { FILL_PLANES(plain_down) }

bool open_scaler(Scaler *scaler, Size from, const Scaling *scaling) {
    Box window = scaling->window;
    *scaler = (Scaler){.height = window.height, .width = window.width, .pitch = PIXEL * round_up(window.width, PIXEL_GROUP)};
    Filter *across = &scaler->across, *down = &scaler->down;
    if (!make_filter(across, from.width, scaling->scaled.width, window.left, window.width, scaling->flip) ||
        !make_filter(down, from.height, scaling->scaled.height, window.top, window.height, false))
        return false;
    scaler->needed = (Box){down->start, across->start, down->stop - down->start, across->stop - across->start};
    /* Rows come in pairs, so there is room for one that gets no weight. */
    return (scaler->rows = malloc((scaler->needed.height + 1) * scaler->pitch));
}

void scale_line(Scaler *scaler, size_t y, const uint8_t *before, const uint8_t *line) {
    if (y % 2 == 0 && y + 1 < scaler->needed.height) return;
    const uint8_t *lines[2] = {y % 2 ? before : line, line};
    uint8_t *first = scaler->rows + (y - y % 2) * scaler->pitch, *out[2] = {first, first + scaler->pitch};
    FASTEST(across)(&scaler->across, scaler->pitch / PIXEL, lines, out);
}

void write_planes(const Scaler *scaler, size_t channels, uint8_t *out) { FASTEST(planes)(scaler, channels, out); }

void close_scaler(Scaler *scaler) {
    void *all[] = {scaler->across.first, scaler->across.count, scaler->across.weights, scaler->rows,
                   scaler->down.first,   scaler->down.count,   scaler->down.weights};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) free(all[i]);
}

static inline void gather(uint8_t *restrict line, const uint8_t *restrict pixel, size_t width, ptrdiff_t step, size_t channels) {
    for (size_t x = 0; x < width; x++, pixel += step) memcpy(line + PIXEL * x, pixel, channels);
}

bool scale_pixels(const Pixels *pixels, const Scaling *scaling, uint8_t *out) {
    Scaler scaler;
    bool opened = open_scaler(&scaler, pixels->size, scaling);
    Box part = scaler.needed;
    size_t pitch = PIXEL * (part.width + scaler.across.taps);
    uint8_t *lines = opened ? calloc(2, pitch) : NULL;
    for (size_t y = 0; lines && y < part.height; y++) {
        const uint8_t *row = pixels->first + (ptrdiff_t)(part.top + y) * pixels->down + (ptrdiff_t)part.left * pixels->across;
        uint8_t *line = lines + y % 2 * pitch;
        /* With a constant size, the copy of a pixel is no call. */
        if (pixels->channels == 3) gather(line, row, part.width, pixels->across, 3);
        else if (pixels->channels == 1) gather(line, row, part.width, pixels->across, 1);
        else gather(line, row, part.width, pixels->across, PIXEL);
        scale_line(&scaler, y, lines, line);
    }
    if ((opened = lines)) write_planes(&scaler, pixels->channels, out);
    free(lines);
    close_scaler(&scaler);
    return opened;
}
