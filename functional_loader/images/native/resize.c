/* Antialiased resizing with Pillow's filters, first down the rows and then across the columns.

   There is a portable version, and one for AVX2 that is twice as fast. Both add the same floats in
   the same order, so every processor gives the same bytes. -DPORTABLE leaves the second out. */

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "native.h"

/* Red, green and blue, and the red of the next pixel, which is carried along and overwritten. */
typedef float Pixel __attribute__((vector_size(16), aligned(4), may_alias));

/* Output pixel i is the sum of the `taps` input pixels from `starts[i]`, each by its weight. */
typedef struct { int taps, *starts; float *weights; } Axis;

typedef struct { const uint8_t *pixels; size_t width; ptrdiff_t stride; } Source;

static double filter(double x, int cubic) {
    x = fabs(x);
    if (!cubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

static Axis weigh(int size, double from, double to, int count, int cubic) {
    double step = fabs(to - from) / count, stretch = fmax(step, 1), reach = stretch * (1 + cubic);
    Axis axis = {(int)fmin(ceil(2 * reach), size), malloc(count * sizeof(int)), NULL};
    if (axis.starts) axis.weights = malloc((size_t)count * axis.taps * sizeof(float));
    for (int i = 0; axis.weights && i < count; i++) {
        size_t at = from < to ? i : count - 1 - i;
        double centre = (from < to ? from : to) + (i + 0.5) * step, total = 0;
        double edge = centre - reach + 0.5, last = size - axis.taps;
        int start = axis.starts[at] = (int)(edge < 0 ? 0 : edge < last ? edge : last);
        float *weights = axis.weights + at * axis.taps;
        for (int tap = 0; tap < axis.taps; tap++)
            total += weights[tap] = filter((start + tap + 0.5 - centre) / stretch, cubic);
        for (int tap = 0; total && tap < axis.taps; tap++) weights[tap] /= total;
    }
    return axis;
}

/* Each of the two sums below is called with small constants, so that its taps are unrolled. */
INLINE void add_rows(const uint8_t *restrict in, ptrdiff_t stride, const float *restrict weights,
                     int taps, int is_first, float *restrict sums, size_t count) {
    for (size_t i = 0; i < count; i++) {
        float sum = weights[0] * in[i];
        for (int tap = 1; tap < taps; tap++) sum += weights[tap] * in[tap * stride + (ptrdiff_t)i];
        sums[i] = is_first ? sum : sums[i] + sum;
    }
}

INLINE void add_columns(const float *in, Axis x, int taps, float *sums, int width) {
    for (int i = 0; i < width; i++, x.weights += taps, sums += 3) {
        const float *pixels = in + 3 * (size_t)x.starts[i];
        Pixel sum = x.weights[0] * *(const Pixel *)pixels;
        for (int tap = 1; tap < taps; tap++)
            sum += x.weights[tap] * *(const Pixel *)(pixels + 3 * (size_t)tap);
        *(Pixel *)sums = sum;
    }
}

INLINE void blend_rows(const uint8_t *in, ptrdiff_t stride, const float *weights, int taps,
                       float *sums, size_t count) {
    int done = taps == 1 ? 1 : 2 + taps % 2;
    if (done == 1) add_rows(in, stride, weights, 1, 1, sums, count);
    else if (done == 2) add_rows(in, stride, weights, 2, 1, sums, count);
    else add_rows(in, stride, weights, 3, 1, sums, count);
    for (; done < taps; done += 2)
        add_rows(in + done * stride, stride, weights + done, 2, 0, sums, count);
}

INLINE void blend_columns(const float *in, Axis x, float *sums, int width) {
    if (x.taps == 2) add_columns(in, x, 2, sums, width);
    else if (x.taps == 3) add_columns(in, x, 3, sums, width);
    else if (x.taps == 4) add_columns(in, x, 4, sums, width);
    else add_columns(in, x, x.taps, sums, width);
}

INLINE void round_off(const float *restrict sums, uint8_t *restrict out, size_t count) {
    for (size_t i = 0; i < count; i++) {
        int level = (int)(sums[i] + 0.5f);
        out[i] = level < 0 ? 0 : level > 255 ? 255 : level;
    }
}

static int resize_portably(Source in, Axis x, Axis y, uint8_t *out, int width, int height) {
    size_t in_count = 3 * in.width, count = 3 * (size_t)width;
    float *wide = calloc(in_count + 1, sizeof(float)), *narrow = calloc(count + 1, sizeof(float));
    int failed = !wide || !narrow;
    for (size_t row = 0; !failed && row < (size_t)height; row++) {
        const uint8_t *first = in.pixels + y.starts[row] * in.stride;
        blend_rows(first, in.stride, y.weights + row * y.taps, y.taps, wide, in_count);
        blend_columns(wide, x, narrow, width);
        round_off(narrow, out + row * count, count);
    }
    free(wide), free(narrow);
    return failed;
}

#if defined(__x86_64__) && !defined(_WIN32) && !defined(PORTABLE)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

/* This version makes two rows at once, and a group of four pixels of each. A vector holds one pixel
   of both rows, each as red, green, blue and a zero, so that no load of floats is misaligned. */
typedef __m256 Twin;
enum { GROUP = 4, LEAST_WIDTH = 6 }; /* 16 bytes are loaded for a group, which has 12. */

/* For each of the two rows: the first of the input rows that it sums, and their weights. */
typedef struct { const uint8_t *pixels[2]; const float *weights[2]; ptrdiff_t stride; } Rows;

/* One tap's share of the group of pixels that begins `skip` bytes after the offset `at`. */
AVX2 INLINE void weigh_group(Rows rows, int tap, size_t at, int skip, Twin shares[GROUP]) {
    ptrdiff_t offset = tap * rows.stride + (ptrdiff_t)at;
    __m256i bytes = _mm256_set_m128i(_mm_loadu_si128((const __m128i *)(rows.pixels[1] + offset)),
                                     _mm_loadu_si128((const __m128i *)(rows.pixels[0] + offset)));
    Twin weight = _mm256_set_m128(_mm_set1_ps(rows.weights[1][tap]),
                                  _mm_set1_ps(rows.weights[0][tap]));
    for (int i = 0; i < GROUP; i++) {
        int red = (skip + 3 * i) - 256; /* The three high bytes are 0xFF, which selects a zero. */
        __m256i picks = _mm256_setr_epi32(red, red + 1, red + 2, -1, red, red + 1, red + 2, -1);
        shares[i] = weight * _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, picks));
    }
}

/* As in `blend_rows`, the first `lead` taps are added one by one, and the others in pairs. */
AVX2 INLINE void blend_group(Rows rows, int lead, int taps, size_t at, int skip, Twin *out) {
    Twin sums[GROUP], first[GROUP], second[GROUP];
    weigh_group(rows, 0, at, skip, sums);
    for (int tap = 1; tap < lead; tap++) {
        weigh_group(rows, tap, at, skip, first);
        for (int i = 0; i < GROUP; i++) sums[i] += first[i];
    }
    for (int tap = lead; tap < taps; tap += 2) {
        weigh_group(rows, tap, at, skip, first);
        weigh_group(rows, tap + 1, at, skip, second);
        for (int i = 0; i < GROUP; i++) sums[i] += first[i] + second[i];
    }
    for (int i = 0; i < GROUP; i++) out[i] = sums[i];
}

/* All groups but the first are loaded with the 4 bytes before them, so that no load passes the end
   of a row. The last group may overlap the one before it. */
AVX2 INLINE void add_twin_rows(Rows rows, int lead, int taps, Twin *restrict out, size_t width) {
    size_t last = width - GROUP;
    blend_group(rows, lead, taps, 0, 0, out);
    for (size_t i = GROUP; i < last; i += GROUP)
        blend_group(rows, lead, taps, 3 * i - 4, 4, out + i);
    blend_group(rows, lead, taps, 3 * last - 4, 4, out + last);
}

/* The finished group of pixels from the column `at` on: for each row, 12 bytes and 4 spare ones. */
AVX2 INLINE __m256i finish_group(const Twin *in, Axis x, size_t taps, size_t at) {
    __m256i levels[GROUP];
    for (size_t i = 0; i < GROUP; i++) {
        const Twin *pixels = in + x.starts[at + i];
        const float *weights = x.weights + (at + i) * taps;
        Twin sum = weights[0] * pixels[0];
        for (size_t tap = 1; tap < taps; tap++) sum += weights[tap] * pixels[tap];
        levels[i] = _mm256_cvttps_epi32(sum + 0.5f);
    }
    __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(levels[0], levels[1]),
                                        _mm256_packs_epi32(levels[2], levels[3]));
    __m128i colours = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(colours));
}

AVX2 INLINE void add_twin_columns(const Twin *in, Axis x, size_t taps, uint8_t *upper,
                                  uint8_t *lower, size_t width) {
    size_t next = 0;
    for (; next + LEAST_WIDTH <= width; next += GROUP) { /* Later groups cover the spare bytes. */
        __m256i bytes = finish_group(in, x, taps, next);
        _mm_storeu_si128((__m128i *)(upper + 3 * next), _mm256_castsi256_si128(bytes));
        _mm_storeu_si128((__m128i *)(lower + 3 * next), _mm256_extracti128_si256(bytes, 1));
    }
    for (; next < width; next += GROUP) {
        size_t at = next < width - GROUP ? next : width - GROUP;
        __m256i bytes = finish_group(in, x, taps, at);
        memcpy(upper + 3 * at, &bytes, 3 * GROUP);
        memcpy(lower + 3 * at, (uint8_t *)&bytes + 16, 3 * GROUP);
    }
}

AVX2 static int resize_twins(Source in, Axis x, Axis y, uint8_t *out, int width, int height) {
    Twin *wide = aligned_alloc(sizeof(Twin), in.width * sizeof(Twin));
    if (!wide) return 1;
    for (size_t row = 0; row < (size_t)height; row += 2) {
        size_t other = row + 1 < (size_t)height ? row + 1 : row;
        Rows rows = {
            {in.pixels + y.starts[row] * in.stride, in.pixels + y.starts[other] * in.stride},
            {y.weights + row * y.taps, y.weights + other * y.taps},
            in.stride};
        if (y.taps == 1) add_twin_rows(rows, 1, 1, wide, in.width);
        else if (y.taps == 2) add_twin_rows(rows, 2, 2, wide, in.width);
        else if (y.taps == 3) add_twin_rows(rows, 3, 3, wide, in.width);
        else if (y.taps == 4) add_twin_rows(rows, 2, 4, wide, in.width);
        else if (y.taps % 2) add_twin_rows(rows, 3, y.taps, wide, in.width);
        else add_twin_rows(rows, 2, y.taps, wide, in.width);

        uint8_t *upper = out + 3 * row * width, *lower = out + 3 * other * width;
        if (x.taps == 2) add_twin_columns(wide, x, 2, upper, lower, width);
        else if (x.taps == 3) add_twin_columns(wide, x, 3, upper, lower, width);
        else if (x.taps == 4) add_twin_columns(wide, x, 4, upper, lower, width);
        else add_twin_columns(wide, x, x.taps, upper, lower, width);
    }
    free(wide);
    return 0;
}
#endif

static int resize(Source in, Axis x, Axis y, uint8_t *out, int width, int height) {
#ifdef AVX2
    if (in.width >= LEAST_WIDTH && width >= LEAST_WIDTH && __builtin_cpu_supports("avx2"))
        return resize_twins(in, x, y, out, width, height);
#endif
    return resize_portably(in, x, y, out, width, height);
}

int fl_resize(const uint8_t *in, int in_width, int in_height, ptrdiff_t stride, double left,
              double top, double right, double bottom, int cubic, uint8_t *out, int width,
              int height) {
    Axis x = weigh(in_width, left, right, width, cubic);
    Axis y = weigh(in_height, top, bottom, height, cubic);
    Source source = {in, in_width, stride};
    int failed = !x.weights || !y.weights || resize(source, x, y, out, width, height);
    free(x.starts), free(x.weights), free(y.starts), free(y.weights);
    return failed;
}
