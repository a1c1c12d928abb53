/* Antialiased resizing with Pillow's filters, one finished row at a time.

   The sums are in floats and in a fixed order, so every processor gives the same bytes. */

#include <math.h>
#include <stdlib.h>

#include "native.h"

/* Red, green and blue, and the red of the next pixel, which is carried along and overwritten. */
typedef float Pixel __attribute__((vector_size(16), aligned(4), may_alias));

/* Output pixel i is the sum of the `taps` input pixels from `starts[i]`, each by its weight. */
typedef struct { int taps, *starts; float *weights; } Axis;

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
        double centre = fmin(from, to) + (i + 0.5) * step, total = 0;
        int start = axis.starts[at] = (int)fmax(0, fmin(centre - reach + 0.5, size - axis.taps));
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

FOR_EACH_PROCESSOR
int fl_resize(const uint8_t *in, int in_width, int in_height, ptrdiff_t stride, double left,
              double top, double right, double bottom, int cubic, uint8_t *out, int width,
              int height) {
    Axis x = weigh(in_width, left, right, width, cubic);
    Axis y = weigh(in_height, top, bottom, height, cubic);
    size_t in_count = 3 * (size_t)in_width, count = 3 * (size_t)width;
    float *wide = calloc(in_count + 1, sizeof(float)), *narrow = calloc(count + 1, sizeof(float));
    int failed = !x.weights || !y.weights || !wide || !narrow;
    for (size_t row = 0; !failed && row < (size_t)height; row++) {
        const float *weights = y.weights + row * y.taps;
        blend_rows(in + y.starts[row] * stride, stride, weights, y.taps, wide, in_count);
        blend_columns(wide, x, narrow, width);
        round_off(narrow, out + row * count, count);
    }
    free(x.starts), free(x.weights), free(y.starts), free(y.weights), free(wide), free(narrow);
    return failed;
}
