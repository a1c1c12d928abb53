/* Huffman decoding that passes quickly over what a crop does not need.

   Entropy decoding is most of a crop's cost, and libjpeg decodes every coefficient above the
   box's last row. Here a block outside the box is only measured, and a restart interval outside
   it is not read at all. One look-up gives up to two symbols. The coefficients are libjpeg's. */

#include "huffman.h"
#include "native.h"

#include <jerror.h>
#include <stdint.h>
#include <string.h>

#define PEEK 10                               /* The bits that one look-up sees. */
#define PADDING (D_MAX_BLOCKS_IN_MCU * 256 + 8) /* More bytes than one MCU can read. */
#if JPEG_LIB_VERSION >= 70
#define DCT_scaled_size DCT_h_scaled_size
#endif

/* `bits` counts a code and its value together, and is 0 for a code longer than PEEK. `advance`
   is how far it moves through the block's 64 coefficients. */
typedef struct { uint8_t bits, advance; uint16_t value_mask; } Symbol;
/* One or two symbols. `bits` and `advance` count both, and a missing second one is all zeros. */
typedef struct {
    uint8_t bits, advance, second_bits, second_advance;
    uint16_t first_mask, second_mask;
} Pair;
typedef struct { Symbol one[1 << PEEK]; Pair two[1 << PEEK]; const JHUFF_TBL *codes; } Table;

typedef struct {
    Table dc[NUM_HUFF_TBLS], ac[NUM_HUFF_TBLS];
    unsigned first, last;        /* The columns that are wanted. */
    unsigned asked, reached;     /* The MCU that libjpeg asks for next, and the one at `bit`. */
    unsigned interval, intervals; /* The MCUs in a restart interval, and how many were begun. */
    unsigned last_dc[MAX_COMPS_IN_SCAN];
    const uint8_t *next, *end;   /* The rest of the file. */
    uint8_t *bytes;              /* The current interval, without its stuffed zeros. */
    size_t bit, bits;
} Scan;

/* The head of libjpeg's private struct, the same in every version. */
typedef struct {
    void (*start_pass)(j_decompress_ptr);
    boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW *);
} Entropy;

/* From a place in zigzag order, plus one, to the place in the block. As in libjpeg, all that
   lies past the end is the last place. An end-of-block symbol so writes a zero over a zero. */
static const uint8_t NATURAL[144] = {
    0,  0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40,
    48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15,
    23, 30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62,
    [64 ... 143] = 63};

static Symbol symbol(int length, int byte) {
    int run = byte >> 4, size = byte & 15, ends_block = !size && run != 15;
    return (Symbol){length + size, ends_block ? 64 : run + 1, (1 << size) - 1};
}

/* libjpeg has checked already that the codes fit their lengths. */
static void fill(Table *table, const JHUFF_TBL *codes) {
    table->codes = codes;
    int at = 0;
    for (int length = 1, number = 0; length <= PEEK; length++)
        for (int i = 0; i < codes->bits[length]; i++) {
            Symbol found = symbol(length, codes->huffval[number++]);
            for (int stop = at + (1 << (PEEK - length)); at < stop; at++) table->one[at] = found;
        }
    memset(table->one + at, 0, ((1 << PEEK) - at) * sizeof(Symbol));
}

static void fill_pairs(Table *table) {
    for (unsigned at = 0; at < 1 << PEEK; at++) {
        Symbol a = table->one[at], b = table->one[(at << a.bits) & ((1 << PEEK) - 1)];
        /* The second code must lie among the bits seen. Its value need not. */
        if (a.advance == 64 || a.bits + b.bits > PEEK + __builtin_ctz(b.value_mask + 1))
            b = (Symbol){0};
        table->two[at] = (Pair){
            a.bits + b.bits, a.advance + b.advance, b.bits, b.advance, a.value_mask, b.value_mask};
    }
}

static __attribute__((noinline)) Symbol long_symbol(j_decompress_ptr jpeg, const Table *table,
                                                    uint64_t window) {
    for (unsigned length = 1, code = 0, number = 0; length <= 16; length++) {
        unsigned count = table->codes->bits[length], rank = (window >> (64 - length)) - code;
        if (rank < count) return symbol(length, table->codes->huffval[number + rank]);
        code = (code + count) << 1, number += count;
    }
    ERREXIT(jpeg, JWRN_HUFF_BAD_CODE);
    __builtin_unreachable();
}

/* At least 57 bits, from `bit` on. */
INLINE uint64_t peek(const uint8_t *bytes, size_t bit) {
    uint64_t word;
    memcpy(&word, bytes + (bit >> 3), 8);
    if (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) word = __builtin_bswap64(word);
    return word << (bit & 7);
}

INLINE Symbol look_up(j_decompress_ptr jpeg, const Table *table, uint64_t window) {
    Symbol found = table->one[window >> (64 - PEEK)];
    return __builtin_expect(found.bits, 1) ? found : long_symbol(jpeg, table, window);
}

/* The signed value that ends `bits` into the window. One whose first bit is 0 is negative. */
INLINE int value(uint64_t window, size_t bits, int mask) {
    int raw = (window >> (-bits & 63)) & mask;
    return raw - (mask & ((2 * raw - mask) >> 31));
}

/* Both loops index the table by `ahead`, what was left of the last window, so that a look-up
   need not wait for the next window's load. Each returns the bit after the block. If the first of
   a pair fills the block, the second was no symbol of it. */
INLINE size_t read_ac(j_decompress_ptr jpeg, const Table *table, const uint8_t *bytes, size_t bit,
                      uint64_t ahead, JCOEF *block) {
    for (size_t place = 1;;) {
        uint64_t window = peek(bytes, bit);
        const Pair *pair = &table->two[ahead >> (64 - PEEK)];
        size_t bits = pair->bits;
        if (__builtin_expect(!bits, 0)) {
            Symbol found = long_symbol(jpeg, table, window);
            ahead = window << found.bits, bit += found.bits, place += found.advance;
            block[NATURAL[place]] = value(window, found.bits, found.value_mask);
            if (place >= 64) return bit;
            continue;
        }
        ahead = window << bits, bit += bits, place += pair->advance;
        size_t between = place - pair->second_advance, second_bits = pair->second_bits;
        /* A second that is missing, or no symbol of the block, lands where the first then goes. */
        block[NATURAL[place]] = value(window, bits, pair->second_mask);
        block[NATURAL[between]] = value(window, bits - second_bits, pair->first_mask);
        if (place >= 64) return bit - (second_bits & -(between >= 64));
    }
}

INLINE size_t skip_ac(j_decompress_ptr jpeg, const Table *table, const uint8_t *bytes, size_t bit,
                      uint64_t ahead) {
    for (size_t place = 1;;) {
        uint64_t window = peek(bytes, bit);
        const Pair *pair = &table->two[ahead >> (64 - PEEK)];
        size_t bits = pair->bits, advance = pair->advance;
        if (__builtin_expect(!bits, 0)) {
            Symbol found = long_symbol(jpeg, table, window);
            bits = found.bits, advance = found.advance;
        }
        ahead = window << bits, bit += bits, place += advance;
        if (place >= 64) return bit - (pair->second_bits & -(place - pair->second_advance >= 64));
    }
}

/* Reads one MCU into `blocks`, or passes over it if that is NULL. */
INLINE void read_mcu(j_decompress_ptr jpeg, Scan *scan, JBLOCKROW *blocks) {
    const uint8_t *bytes = scan->bytes;
    size_t bit = scan->bit;
    for (int number = 0; number < jpeg->blocks_in_MCU; number++) {
        int member = jpeg->MCU_membership[number];
        const jpeg_component_info *component = jpeg->cur_comp_info[member];
        const Table *ac = &scan->ac[component->ac_tbl_no];
        uint64_t window = peek(bytes, bit);
        Symbol dc = look_up(jpeg, &scan->dc[component->dc_tbl_no], window);
        scan->last_dc[member] += value(window, dc.bits, dc.value_mask);
        window <<= dc.bits, bit += dc.bits;
        if (blocks) blocks[number][0][0] = (JCOEF)scan->last_dc[member];
        bit = blocks && component->DCT_scaled_size > 1
                  ? read_ac(jpeg, ac, bytes, bit, window, blocks[number][0])
                  : skip_ac(jpeg, ac, bytes, bit, window);
    }
    if (bit > scan->bits) ERREXIT(jpeg, JWRN_HIT_MARKER);
    scan->bit = bit, scan->reached++;
}

/* Moves on to the next restart interval. A scan without restarts is one interval. */
static void begin_interval(j_decompress_ptr jpeg, Scan *scan) {
    const uint8_t *next = scan->next, *end = scan->end;
    if (scan->intervals) {
        if (end - next < 2 || next[1] != JPEG_RST0 + (scan->intervals - 1) % 8)
            ERREXIT(jpeg, JWRN_MUST_RESYNC);
        next += 2;
    }
    for (uint8_t *out = scan->bytes;; *out++ = 0xFF, next += 2) {
        const uint8_t *mark = memchr(next, 0xFF, end - next);
        if (!mark || mark + 1 == end) ERREXIT(jpeg, JWRN_JPEG_EOF);
        memcpy(out, next, mark - next);
        out += mark - next, next = mark;
        scan->bits = 8 * (size_t)(out - scan->bytes);
        if (mark[1]) break;
    }
    memset(scan->last_dc, 0, sizeof scan->last_dc);
    scan->next = next, scan->bit = 0, scan->reached = scan->intervals++ * scan->interval;
}

/* An MCU that is not wanted is only counted. The next one that is wanted catches up. */
FOR_EACH_PROCESSOR static boolean decode_mcu(j_decompress_ptr jpeg, JBLOCKROW *blocks) {
    Scan *scan = jpeg->client_data;
    unsigned mcu = scan->asked++, column = mcu % jpeg->MCUs_per_row;
    if (!blocks || column < scan->first || column > scan->last) return TRUE;
    while (mcu >= scan->intervals * scan->interval) begin_interval(jpeg, scan);
    while (scan->reached < mcu) read_mcu(jpeg, scan, NULL);
    read_mcu(jpeg, scan, blocks);
    return TRUE;
}

void decode_only_columns(j_decompress_ptr jpeg, unsigned first, unsigned last) {
    size_t size = jpeg->src->bytes_in_buffer;
    Scan *scan = jpeg->mem->alloc_large((j_common_ptr)jpeg, JPOOL_IMAGE, sizeof(Scan));
    scan->bytes = jpeg->mem->alloc_large((j_common_ptr)jpeg, JPOOL_IMAGE, size + PADDING);
    scan->next = jpeg->src->next_input_byte, scan->end = scan->next + size;
    scan->first = first, scan->last = last, scan->asked = scan->intervals = 0;
    scan->interval = jpeg->restart_interval ? jpeg->restart_interval : ~0u;
    for (int i = 0; i < NUM_HUFF_TBLS; i++) scan->dc[i].codes = scan->ac[i].codes = NULL;
    for (int member = 0; member < jpeg->comps_in_scan; member++) {
        const jpeg_component_info *component = jpeg->cur_comp_info[member];
        int dc = component->dc_tbl_no, ac = component->ac_tbl_no;
        if (!scan->dc[dc].codes) fill(&scan->dc[dc], jpeg->dc_huff_tbl_ptrs[dc]);
        if (scan->ac[ac].codes) continue;
        fill(&scan->ac[ac], jpeg->ac_huff_tbl_ptrs[ac]);
        fill_pairs(&scan->ac[ac]);
    }
    jpeg->client_data = scan;
    ((Entropy *)jpeg->entropy)->decode_mcu = decode_mcu;
}
