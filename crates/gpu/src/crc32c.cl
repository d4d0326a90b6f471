/* The kernel that checks blocks where they have landed: one thread, one block, one CRC32C.
 *
 * crc32c.ptx is made from this file, in this folder:
 *
 *     clang --target=nvptx64-nvidia-cuda -march=sm_52 -O2 -S -o crc32c.ptx \
 *         -fno-verbose-asm -cl-no-stdinc crc32c.cl
 *
 * The tests' stand-in for the driver compiles it as C for the CPU, and defines THREAD itself.
 */

#ifdef __NVPTX__
#define THREAD \
    (__nvvm_read_ptx_sreg_ctaid_x() * __nvvm_read_ptx_sreg_ntid_x() + __nvvm_read_ptx_sreg_tid_x())
#endif

/* Each of `count` words holds the address of a block of 4 KiB, and is replaced by its CRC. */
__kernel void crc32c(__global unsigned long *words, unsigned count) {
    unsigned index = THREAD, crc = ~0u;
    if (index >= count) {
        return;
    }
    __global const unsigned char *block = (__global const unsigned char *)words[index];
    for (unsigned at = 0; at < 4096; at++) {
        crc ^= block[at];
        for (int bit = 0; bit < 8; bit++) {
            crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78u : 0);
        }
    }
    words[index] = ~crc;
}
