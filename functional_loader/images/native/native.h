/* What compiled.py calls. Images are rows of RGB bytes, and no function keeps any state. */

#include <stddef.h>
#include <stdint.h>

/* Decodes a window of a JPEG, at 1/shrink of its size, into `out`. Returns 0 if all went well,
   and otherwise leaves the file to Pillow. Any bytes and any window are safe. */
int fl_decode(const uint8_t *data, size_t size, int shrink, int left, int top, int width,
              int height, uint8_t *out);

/* Resizes a box of `in`, whose rows lie `stride` bytes apart, with Pillow's bilinear or bicubic
   filter. A box whose edges are swapped gives a mirror image. Returns 0 unless memory ran out. */
int fl_resize(const uint8_t *in, int in_width, int in_height, ptrdiff_t stride, double left,
              double top, double right, double bottom, int cubic, uint8_t *out, int width,
              int height);

#define INLINE static inline __attribute__((always_inline))

/* Compiles a function twice, and picks the one for this processor as the library loads. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define FOR_EACH_PROCESSOR __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif
