#include <stdio.h> /* jpeglib.h needs it first. */

#include <jpeglib.h>

/* Takes over the entropy decoding of a sequential Huffman scan that has just been started. Only
   the MCUs in columns `first` to `last` get coefficients. Corruption is an error, never guessed at. */
void decode_only_columns(j_decompress_ptr jpeg, unsigned first, unsigned last);
