/* Never draws the tokens whose ids are listed in sampler_args, such as "[17, 2045]". */
#include <logitd_sampler.h>

void sampler_step(Ctx *ctx) {
    double token;
    for (uint32_t at = 0; next_number(ctx, &at, &token);) {
        if (token < 0 || token >= ctx->n_vocab) fail(ctx, "a banned id is not in the vocabulary");
        for (uint32_t i = 0; i < ctx->n_rows; i++)
            if (!ctx->rows[i].ended) ctx->rows[i].logits[(uint32_t)token] = MASKED;
    }
}
