/* AMX's instructions for one thread, after Intel's manual. Each aborts where hardware would fault. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static uint8_t config[64], tiles[8][16][64];

static int rows(int tile) {
    if (config[0] != 1 || tile > 7 || !config[48 + tile]) abort();
    return config[48 + tile];
}

static int bytes(int tile) { return config[16 + 2 * tile] | config[17 + 2 * tile] << 8; }

void emulated_ldtilecfg(const void *given) {
    memcpy(config, given, 64), memset(tiles, 0, sizeof tiles);
    for (int at = 1; at < 64; at++)
        if (config[at] > (at < 16 ? 0 : at < 32 ? 64 * !(at % 2) : at < 48 || at > 55 ? 0 : 16)) abort();
}

void emulated_tilerelease(void) { memset(config, 0, 64); }

void emulated_tilezero(uint8_t tile) { memset(tiles[tile], 0, 64 * rows(tile)); }

void emulated_tileloadd64(uint8_t tile, const char *from, int64_t stride) {
    for (int i = 0; i < rows(tile); i++) memcpy(tiles[tile][i], from + i * stride, bytes(tile));
}

void emulated_tilestored64(uint8_t tile, char *to, int64_t stride) {
    for (int i = 0; i < rows(tile); i++) memcpy(to + i * stride, tiles[tile][i], bytes(tile));
}

static float bfloat16(uint16_t bits) {
    return (union { uint32_t bits; float value; }){(uint32_t)bits << 16}.value;
}

static float float16(uint16_t bits) {
    float size = (union { uint32_t bits; float value; }){(bits & 0x7FFF) << 13}.value * 0x1p112f;
    return bits >> 15 ? -size : size;
}

#define PRODUCT(name, Total, Left, Right, value)                                              \
    void emulated_##name(uint8_t c, uint8_t a, uint8_t b) {                                   \
        int each = 4 / sizeof(Left);                                                          \
        if (a == b || a == c || b == c || rows(a) != rows(c)) abort();                        \
        if (bytes(a) / 4 != rows(b) || bytes(b) != bytes(c)) abort();                         \
        for (int i = 0; i < rows(c); i++)                                                     \
            for (int j = 0; j < bytes(c) / 4; j++)                                            \
                for (int k = 0; k < rows(b) * each; k++)                                      \
                    ((Total *)tiles[c][i])[j] +=                                              \
                        value(((Left *)tiles[a][i])[k]) *                                     \
                        value(((Right *)tiles[b][k / each])[j * each + k % each]);            \
    }

PRODUCT(tdpbusd, uint32_t, uint8_t, int8_t, )
PRODUCT(tdpbssd, uint32_t, int8_t, int8_t, )
PRODUCT(tdpbf16ps, float, uint16_t, uint16_t, bfloat16)
PRODUCT(tdpfp16ps, float, uint16_t, uint16_t, float16)
