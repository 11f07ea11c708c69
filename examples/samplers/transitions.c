/* A transition table over classes of tokens, by a token's first byte after any space:
 * 0 letter, 1 digit, 2 anything else.
 *
 * sampler_args holds 4 rows of 3 weights: from each class, and then from the start, to each class.
 * A weight is added to the logit, and -inf forbids. This makes letters and digits take turns:
 *
 *     [[-inf, 0, -inf], [0, -inf, -inf], [0, 0, 0], [0, 0, -inf]]
 */
#include <logitd_sampler.h>

enum { LETTER, DIGIT, OTHER, CLASSES, START = CLASSES };

static float weights[CLASSES + 1][CLASSES];
static uint8_t *class_of;

static uint8_t classify(const char *bytes, uint32_t len) {
    uint32_t first = len > 1 && bytes[0] == ' ';
    char c = len ? bytes[first] : 0;
    if ((c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z')) return LETTER;
    return c >= '0' && c <= '9' ? DIGIT : OTHER;
}

static void start(Ctx *ctx) {
    uint32_t at = 0;
    double weight;
    for (int from = 0; from <= START; from++)
        for (int to = 0; to < CLASSES; to++) {
            if (!next_number(ctx, &at, &weight)) fail(ctx, "sampler_args must hold 12 weights");
            weights[from][to] = weight;
        }
    class_of = allocate(ctx->n_vocab);
    for (uint32_t token = 0; token < ctx->n_vocab; token++)
        class_of[token] = classify(token_bytes(ctx, token), token_len(ctx, token));
}

void sampler_step(Ctx *ctx) {
    if (ctx->step == 0) start(ctx);
    for (uint32_t i = 0; i < ctx->n_rows; i++) {
        Row *row = &ctx->rows[i];
        if (row->ended) continue;
        const float *from = weights[row->len ? class_of[row->tokens[row->len - 1]] : START];
        for (uint32_t token = 0; token < ctx->n_vocab; token++)
            row->logits[token] += from[class_of[token]];
    }
}
