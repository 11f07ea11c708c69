/* Keeps the phrase in sampler_args out of the text, however it is split into tokens and whatever
 * the case of its ASCII letters.
 *
 * Rows are sampled as usual. One that completes the phrase goes back to the token where the phrase
 * began, and that token is banned in that place only. So the phrase's words stay usable elsewhere,
 * which banning their tokens would not allow.
 */
#include <logitd_sampler.h>

/* A row's bans form a stack, latest place on top. Its tag points to the top. */
typedef struct Ban {
    uint32_t place, token;
    const struct Ban *below;
} Ban;

static char lower(char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; }

/* The place of the token where the phrase starts, if it ends at byte `end` of the last token. */
static int32_t phrase_start(const Ctx *ctx, const Row *row, uint32_t end) {
    int32_t place = row->len - 1;
    for (uint32_t left = ctx->args_len; left > 0; left--) {
        while (end == 0) {
            if (--place < 0) return -1;
            end = token_len(ctx, row->tokens[place]);
        }
        if (lower(token_bytes(ctx, row->tokens[place])[--end]) != lower(ctx->args[left - 1]))
            return -1;
    }
    return place;
}

static int32_t find_phrase(const Ctx *ctx, const Row *row) {
    if (row->len == 0 || row->ended == ENDED_EOS) return -1;
    for (uint32_t end = 1; end <= token_len(ctx, row->tokens[row->len - 1]); end++) {
        int32_t place = phrase_start(ctx, row, end);
        if (place >= 0) return place;
    }
    return -1;
}

static void go_back(Ctx *ctx, uint32_t index, uint32_t place) {
    const Row *row = &ctx->rows[index];
    const Ban *below = (const Ban *)row->tag;
    while (below && below->place > place) below = below->below; /* their history is gone */
    Ban *ban = allocate(sizeof(Ban));
    *ban = (Ban){place, row->tokens[place], below};
    ctx->next[index] =
        (Next){.row = index, .op = OP_TOKENS, .back = row->len - place, .tag = (uint32_t)ban};

    log_text(ctx, "row ");
    log_number(ctx, index);
    log_text(ctx, ": back ");
    log_number(ctx, row->len - place);
    log_text(ctx, "\n");
}

/* How many tokens a stream may have sent. A row that goes back twice could otherwise reach them. */
static uint32_t maybe_sent(const Ctx *ctx) {
    static uint32_t sent;
    uint32_t shortest = ctx->max_tokens;
    for (uint32_t i = 0; i < ctx->n_rows; i++)
        if (ctx->rows[i].len < shortest) shortest = ctx->rows[i].len;
    if (shortest > sent + ctx->hold) sent = shortest - ctx->hold;
    return sent;
}

void sampler_step(Ctx *ctx) {
    if (ctx->args_len == 0) fail(ctx, "sampler_args must be the phrase to ban");
    ctx->hold = ctx->args_len; /* the phrase has at most one token a byte */
    uint32_t sent = maybe_sent(ctx);

    for (uint32_t i = 0; i < ctx->n_rows; i++) {
        Row *row = &ctx->rows[i];
        int32_t place = find_phrase(ctx, row);
        if (place >= 0) {
            go_back(ctx, i, (uint32_t)place > sent ? (uint32_t)place : sent);
        } else if (!row->ended) {
            for (const Ban *ban = (const Ban *)row->tag; ban && ban->place == row->len;
                 ban = ban->below)
                row->logits[ban->token] = MASKED;
        }
    }
}
