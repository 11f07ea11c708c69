/* Beam search as transformers does it, with a length penalty of 1. sampler_args is the width.
 *
 * A live row's score is the sum of its logits. It is divided by the length when the row is handed
 * in.
 */
#include <logitd_sampler.h>

typedef struct {
    float total;
    uint32_t row, token;
} Candidate;

/* The best candidates so far, in order. */
typedef struct {
    Candidate *items;
    uint32_t len, capacity;
} Ranking;

static uint32_t width;
static Ranking candidates, finished;

static Ranking new_ranking(uint32_t capacity) {
    return (Ranking){allocate(capacity * sizeof(Candidate)), 0, capacity};
}

static float score_to_beat(const Ranking *ranking) {
    return ranking->len < ranking->capacity ? MASKED : ranking->items[ranking->len - 1].total;
}

static void offer(Ranking *ranking, Candidate candidate) {
    if (candidate.total <= score_to_beat(ranking)) return;
    if (ranking->len < ranking->capacity) ranking->len++;
    uint32_t i = ranking->len - 1;
    for (; i > 0 && ranking->items[i - 1].total < candidate.total; i--)
        ranking->items[i] = ranking->items[i - 1];
    ranking->items[i] = candidate;
}

static void start(Ctx *ctx) {
    double number = 4;
    next_number(ctx, &(uint32_t){0}, &number);
    /* Beside the live rows, as many again may have just ended. */
    if (number < 1 || 2 * number > ctx->max_rows) fail(ctx, "the width must be 1 to max_rows / 2");
    width = number;
    candidates = new_ranking((1 + ctx->n_eos) * width);
    finished = new_ranking(width);
}

static void extend(Ctx *ctx, const Candidate *candidate) {
    Next *next = add_next(ctx, candidate->row, OP_TOKENS);
    next->n = 1;
    next->data = &candidate->token;
    next->score = candidate->total;
}

void sampler_step(Ctx *ctx) {
    if (ctx->step == 0) start(ctx);
    uint32_t n_rows = ctx->step == 0 ? 1 : ctx->n_rows; /* the first rows are all alike */
    float best_live = MASKED;

    ctx->n_next = 0;
    for (uint32_t i = 0; i < n_rows; i++) {
        const Row *row = &ctx->rows[i];
        if (row->ended) {
            float score = add_next(ctx, i, OP_EMIT)->score = row->score / row->len;
            offer(&finished, (Candidate){.total = score});
        } else if (row->score > best_live) {
            best_live = row->score;
        }
    }
    if (ctx->step > 0 && best_live / ctx->step <= score_to_beat(&finished)) return;

    candidates.len = 0;
    for (uint32_t i = 0; i < n_rows; i++) {
        const Row *row = &ctx->rows[i];
        for (uint32_t token = 0; !row->ended && token < ctx->n_vocab; token++)
            offer(&candidates, (Candidate){row->score + row->logits[token], i, token});
    }
    uint32_t running = 0;
    for (uint32_t place = 0; place < candidates.len && running < width; place++) {
        const Candidate *candidate = &candidates.items[place];
        bool ends = is_eos(ctx, candidate->token) || ctx->step + 1 == ctx->max_tokens;
        if (!ends || place < width) extend(ctx, candidate);
        running += !ends;
    }
}
