/* Version 1 of logitd's sampler interface.
 *
 * Include this header in one C file, define sampler_step(), and build it with
 * `logitd sampler build FILE.c`. There is no C library.
 */
#ifndef LOGITD_SAMPLER_H
#define LOGITD_SAMPLER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The logit of a token that cannot be drawn. */
#define MASKED (-__builtin_inff())

/* Row.ended */
enum { LIVE, ENDED_EOS, ENDED_STOP, ENDED_MAX_TOKENS, ENDED_CONTENT_FILTER };

/* Next.op */
enum { OP_SAMPLE, OP_TOKENS, OP_TEXT, OP_EMIT };

typedef struct {
    uint32_t len;
    const uint32_t *tokens; /* the generated ones */
    float *logits;          /* n_vocab log-probabilities to edit in place; NULL once ended */
    uint32_t ended;
    float logprob;          /* the raw sum over tokens */
    float score;            /* score and tag come from the Next that made this row */
    uint32_t tag;
} Row;

typedef struct {
    uint32_t row;
    uint32_t op;
    uint32_t back;    /* tokens to drop first; 0 for OP_SAMPLE */
    uint32_t n;       /* ids for OP_TOKENS, bytes for OP_TEXT */
    const void *data; /* read after the step returns, so it must not be on the stack */
    float score;
    uint32_t tag;
} Next;

typedef struct {
    uint32_t size; /* of the host's Ctx, which may grow at its end */
    uint32_t n_vocab;
    uint32_t n_eos;
    const uint32_t *eos;
    uint32_t seed;
    uint32_t max_rows;
    uint32_t max_tokens;
    uint32_t prompt_len;
    const uint32_t *prompt;
    uint32_t args_len;
    const char *args; /* UTF-8, with no terminating zero */
    const uint32_t *vocab_offsets;
    const char *vocab_bytes;

    /* The host sets these before each step. */
    uint32_t step;
    uint32_t n_rows;
    Row *rows;
    uint32_t n_next;
    Next *next; /* room for 2 * max_rows; next[i] starts as "sample or emit row i" */

    /* The program sets these. */
    uint32_t hold; /* trailing tokens that a stream keeps back */
    uint32_t log_len;
    const char *log;
    uint32_t result_len;
    const char *result;
} Ctx;

_Static_assert(sizeof(Row) == 28 && sizeof(Next) == 28 && sizeof(Ctx) == 92, "build for wasm32");

/* Define this. It is called once a step. */
void sampler_step(Ctx *ctx);

/* ---- The log ---- */

/* Appends to this step's log, which holds 16 KiB. */
static inline void log_bytes(Ctx *ctx, const char *bytes, uint32_t len) {
    static char buffer[16384];
    ctx->log = buffer;
    for (uint32_t i = 0; i < len && ctx->log_len < sizeof buffer; i++)
        buffer[ctx->log_len++] = bytes[i];
}

static inline void log_text(Ctx *ctx, const char *text) {
    while (*text) log_bytes(ctx, text++, 1);
}

static inline void log_number(Ctx *ctx, uint32_t number) {
    if (number >= 10) log_number(ctx, number / 10);
    log_bytes(ctx, &"0123456789"[number % 10], 1);
}

/* Ends the request with a sampler_error that shows the message. */
_Noreturn static inline void fail(Ctx *ctx, const char *message) {
    log_text(ctx, message);
    __builtin_trap();
}

/* ---- Memory ---- */

/* Zeroed, 16-aligned memory that lasts as long as the program. Traps at the server's limit. */
static inline void *allocate(size_t bytes) {
    static uint64_t top, end;
    uint64_t size = ((uint64_t)bytes + 15) / 16 * 16;
    if (!top || top + size > end) {
        size_t pages = size / 65536 + 1, first = __builtin_wasm_memory_grow(0, pages);
        if (first == SIZE_MAX) __builtin_trap();
        top = (uint64_t)first * 65536;
        end = top + (uint64_t)pages * 65536;
    }
    top += size;
    return (void *)(uintptr_t)(top - size);
}

/* ---- Tokens ---- */

static inline const char *token_bytes(const Ctx *ctx, uint32_t token) {
    return ctx->vocab_bytes + ctx->vocab_offsets[token];
}

static inline uint32_t token_len(const Ctx *ctx, uint32_t token) {
    return ctx->vocab_offsets[token + 1] - ctx->vocab_offsets[token];
}

static inline bool is_eos(const Ctx *ctx, uint32_t token) {
    for (uint32_t i = 0; i < ctx->n_eos; i++)
        if (ctx->eos[i] == token) return true;
    return false;
}

/* ---- Entries ---- */

/* Lists one more entry, with the row's score and tag. Set n_next to 0 to start from nothing. */
static inline Next *add_next(Ctx *ctx, uint32_t row, uint32_t op) {
    if (ctx->n_next >= 2 * ctx->max_rows) fail(ctx, "there is no room for another entry");
    Next *next = &ctx->next[ctx->n_next++];
    *next = (Next){.row = row, .op = op, .score = ctx->rows[row].score, .tag = ctx->rows[row].tag};
    return next;
}

/* ---- Arguments ---- */

/* Reads the next number in sampler_args, such as 7, -1.5 or -inf, from byte *at onwards.
 * Spaces, commas and brackets separate numbers. Returns false when none is left. */
static inline bool next_number(Ctx *ctx, uint32_t *at, double *number) {
    const char *p = ctx->args + *at, *end = ctx->args + ctx->args_len;
    while (p < end && ((unsigned char)*p <= ' ' || *p == ',' || *p == '[' || *p == ']')) p++;
    if (p == end) return false;
    double sign = *p == '-' ? -1 : 1, digits = 0, scale = 1;
    p += *p == '-';
    const char *start = p;
    if (end - p >= 3 && p[0] == 'i' && p[1] == 'n' && p[2] == 'f') {
        digits = __builtin_inf();
        p += 3;
    }
    for (; p < end && *p >= '0' && *p <= '9'; p++) digits = digits * 10 + (*p - '0');
    if (p == start) fail(ctx, "sampler_args must hold only numbers");
    if (p < end && *p == '.')
        for (p++; p < end && *p >= '0' && *p <= '9'; p++, scale *= 10)
            digits = digits * 10 + (*p - '0');
    *number = sign * digits / scale;
    *at = p - ctx->args;
    return true;
}

/* ---- Mathematics ----
 *
 * Both are within one unit in the last place. They use only exactly rounded operations, in a fixed
 * order, so their bits are the same everywhere. Without the pragmas, the compiler would fuse
 * multiplications with additions where it works a result out itself.
 *
 * Each splits ln 2 into its first 32 bits, whose product with an exponent is exact, and the rest.
 */

/* e to the power x. MASKED gives 0. */
static inline double sampler_exp(double x) {
#pragma STDC FP_CONTRACT OFF
    if (x != x) return __builtin_nan("");
    if (x > 710) return __builtin_inf();
    if (x < -746) return 0;
    /* e^x = 2^k e^r, where |r| <= ln 2 / 2, and e^r = 1 + r + r^2 (1/2! + r/3! + ...). */
    double k = __builtin_rint(x * 0x1.71547652b82fep0);
    double high = x - k * 0x1.62e42feep-1, low = k * 0x1.a39ef35793c76p-33, r = high - low;
    double series = 0, factorial = 6227020800; /* 13! */
#pragma clang loop unroll(full)
    for (int n = 13; n >= 2; factorial /= n--) series = series * r + 1 / factorial;
    double power = 1 + (high + (r * r * series - low));
    /* 2^k itself may be out of range, so it comes as two factors. */
    int32_t half = (int32_t)k / 2, rest = (int32_t)k - half;
    union { uint64_t bits; double value; } first = {(uint64_t)(1023 + half) << 52},
                                           second = {(uint64_t)(1023 + rest) << 52};
    return power * first.value * second.value;
}

/* The natural logarithm. 0 gives MASKED, and a negative number NaN. */
static inline double sampler_log(double x) {
#pragma STDC FP_CONTRACT OFF
    if (!(x >= 0)) return __builtin_nan("");
    if (x == 0) return -__builtin_inf();
    if (x == __builtin_inf()) return x;
    /* x = 2^k (1 + f), where 1 + f is within a factor of sqrt 2 of 1. */
    bool denormal = x < 0x1p-1022;
    union { double value; uint64_t bits; } parts = {denormal ? x * 0x1p52 : x};
    int32_t k = (int32_t)(parts.bits >> 52) - 1023 - 52 * denormal;
    parts.bits = (parts.bits & 0xfffffffffffffull) | 1023ull << 52;
    if (parts.value > 0x1.6a09e667f3bcdp0) {
        parts.value /= 2;
        k++;
    }
    /* With s = f / (2 + f), ln(1 + f) = 2s + s (2s^2/3 + 2s^4/5 + ...). To keep the rounding of s
     * out of the largest terms, 2s is written as f - f^2/2 + s f^2/2. */
    double f = parts.value - 1, s = f / (2 + f), half_square = f * f / 2, series = 0;
#pragma clang loop unroll(full)
    for (int n = 21; n >= 3; n -= 2) series = (series + 2.0 / n) * (s * s);
    double small = s * (half_square + series) + k * 0x1.a39ef35793c76p-33;
    return k * 0x1.62e42feep-1 + (f - (half_square - small));
}

/* ---- The exports ---- */

__attribute__((export_name("sampler_v1_alloc"))) void *sampler_v1_alloc(uint32_t bytes) {
    return allocate(bytes);
}

__attribute__((export_name("sampler_v1_step"))) void sampler_v1_step(Ctx *ctx) {
    sampler_step(ctx);
}

#endif
