/* Decodes a window of a JPEG with libjpeg-turbo, to the pixels that a whole decode has there. */

#include <setjmp.h>
#include <string.h>

#include "huffman.h"
#include "native.h"

#include <jerror.h> /* After jpeglib.h, which huffman.h includes. */

#if !defined(LIBJPEG_TURBO_VERSION_NUMBER) || LIBJPEG_TURBO_VERSION_NUMBER < 2001000
#error "Needs libjpeg-turbo 2.1 or later. Earlier versions skip rows wrongly."
#endif

/* Colour is interpolated between columns, so those at the edge of a partial decode are wrong. */
#define SPARE_COLUMNS 8

typedef struct { struct jpeg_error_mgr manager; jmp_buf escape; } Errors;

static void give_up(j_common_ptr jpeg) { longjmp(((Errors *)jpeg->err)->escape, 1); }

/* libjpeg only warns of a file that ends early, and makes up the rest. Other warnings are harmless. */
static void give_up_if_truncated(j_common_ptr jpeg, int level) {
    if (level < 0 && jpeg->err->msg_code == JWRN_JPEG_EOF) give_up(jpeg);
}

/* Grey, 4:4:4, 4:2:2, 4:4:0 or 4:2:0. For some rarer sampling, such as 4×2 or 2×4, libjpeg-turbo
   before 3.0 leaves pixels unwritten when it both scales and crops. */
static int has_common_sampling(j_decompress_ptr jpeg) {
    for (int n = 0; n < jpeg->num_components; n++) {
        int most = n == 0 ? 2 : 1;
        if (jpeg->comp_info[n].h_samp_factor > most || jpeg->comp_info[n].v_samp_factor > most)
            return 0;
    }
    return 1;
}

static int read_window(j_decompress_ptr jpeg, int shrink, unsigned left, unsigned top,
                       unsigned width, unsigned height, uint8_t *out) {
    jpeg_read_header(jpeg, TRUE);
    if (!has_common_sampling(jpeg)) return 1;
    jpeg->out_color_space = JCS_RGB;
    jpeg->scale_num = 1, jpeg->scale_denom = shrink;
    jpeg_calc_output_dimensions(jpeg);
    if (left + width > jpeg->output_width || top + height > jpeg->output_height) return 1;
    jpeg_start_decompress(jpeg);

    JDIMENSION start = left < SPARE_COLUMNS ? 0 : left - SPARE_COLUMNS;
    JDIMENSION stop = left + width + SPARE_COLUMNS;
    JDIMENSION columns = (stop < jpeg->output_width ? stop : jpeg->output_width) - start;
    jpeg_crop_scanline(jpeg, &start, &columns); /* Moves `start` back to the edge of an MCU. */
    if (!jpeg_has_multiple_scans(jpeg) && !jpeg->arith_code) {
        unsigned mcu = DCTSIZE / shrink * (jpeg->comps_in_scan > 1 ? jpeg->max_h_samp_factor : 1);
        decode_only_columns(jpeg, start / mcu, (start + columns - 1) / mcu);
    }

    /* libjpeg-turbo writes an aligned row past the processor's cache, and the copy would then have
       to fetch it from memory. So the row begins at an odd address. */
    JSAMPARRAY row = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, 3 * columns + 1, 1);
    row[0]++;
    if (top && jpeg_skip_scanlines(jpeg, top) != top) return 1;
    for (size_t y = 0; y < height; y++) {
        if (jpeg_read_scanlines(jpeg, row, 1) != 1) return 1;
        memcpy(out + 3 * y * width, row[0] + 3 * (left - start), 3 * width);
    }
    return 0;
}

int fl_decode(const uint8_t *data, size_t size, int shrink, int left, int top, int width,
              int height, uint8_t *out) {
    if (shrink < 1 || DCTSIZE % shrink || left < 0 || top < 0 || width < 1 || height < 1) return 1;
    struct jpeg_decompress_struct jpeg = {0};
    Errors errors;
    jpeg.err = jpeg_std_error(&errors.manager);
    errors.manager.error_exit = give_up, errors.manager.emit_message = give_up_if_truncated;
    volatile int failed = 1;
    if (!setjmp(errors.escape)) {
        jpeg_create_decompress(&jpeg);
        jpeg_mem_src(&jpeg, data, size);
        failed = read_window(&jpeg, shrink, left, top, width, height, out);
    }
    jpeg_destroy_decompress(&jpeg);
    return failed;
}
