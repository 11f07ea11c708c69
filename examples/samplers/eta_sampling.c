/* Eta sampling: masks the tokens whose probability is under min(e, sqrt(e) * exp(-entropy)), so it
 * cuts less where the model is less sure. sampler_args holds e, such as 0.002.
 */
#include <logitd_sampler.h>

static void cut_tail(float *logits, uint32_t count, double log_epsilon) {
    float highest = MASKED;
    for (uint32_t token = 0; token < count; token++)
        if (logits[token] > highest) highest = logits[token];

    /* Bias and masks leave the logits unnormalised. */
    double total = 0, weighted = 0;
    for (uint32_t token = 0; token < count; token++) {
        if (logits[token] == MASKED) continue;
        double logit = (double)logits[token] - highest, weight = sampler_exp(logit);
        total += weight;
        weighted += weight * logit;
    }
    double log_total = sampler_log(total), entropy = log_total - weighted / total;
    double log_eta = log_epsilon / 2 - entropy;
    if (log_eta > log_epsilon) log_eta = log_epsilon;

    for (uint32_t token = 0; token < count; token++)
        if (logits[token] < highest + log_total + log_eta) logits[token] = MASKED;
}

void sampler_step(Ctx *ctx) {
    uint32_t at = 0;
    double epsilon;
    if (!next_number(ctx, &at, &epsilon) || epsilon <= 0 || epsilon >= 1)
        fail(ctx, "sampler_args must be a number between 0 and 1");
    for (uint32_t i = 0; i < ctx->n_rows; i++)
        if (!ctx->rows[i].ended) cut_tail(ctx->rows[i].logits, ctx->n_vocab, sampler_log(epsilon));
}
