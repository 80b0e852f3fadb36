"""Sizes that the device's operators fix. Layers choose their forms by these, and the twins check them."""

BLOCK_SIZE = 128  # tokens in a cache block: the one size that every attention operator accepts
HEAD_SIZES = (64, 128, 256)  # of dense attention
MLA_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)  # on one rank
LATENT_SIZE = 512
ROPE_SIZE = 64  # of MLA's rotary key
TILE_SIZE = 128  # the latent values that share a scale in an int8 cache
# The bytes of that cache's row: the int8 latent, the 16-bit rotary key, and the tiles' float32 scales.
PACKED_PARTS = (LATENT_SIZE, 2 * ROPE_SIZE, 4 * LATENT_SIZE // TILE_SIZE)
PACKED_SIZE = sum(PACKED_PARTS)
MOST_INT8_POSITIONS = 2048
INT4_ALIGNMENT = 64  # of k and n in a grouped product: 32 bytes
