"""Qwen4: the layers of Qwen3.5 on several residual streams, with an index for their attention."""

from dataclasses import replace

from logitd._models.config import FULL, INDEXED, LINEAR, Config
from logitd._models.decoder import Decoder
from logitd._models.families import common
from logitd._models.families.qwen import qwen3_5
from logitd._models.layers.attention import Indexer
from logitd._models.layers.base import Block, Part
from logitd._models.layers.ngrams import NgramEmbeddings
from logitd._models.layers.streams import FinalMix, HyperConnection, Streams

_DENSE = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 16,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_MOE = _DENSE | {
    "indexer_n_heads": 4,
    "norm_topk_prob": True,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
}
_MOST_STREAMS = 64


def _indexer(config: Config) -> Indexer:
    if config.count("indexer_kv_heads", 1) != 1:
        config.refuse("indexer_kv_heads")
    block = config.count("indexer_compress_ratio")
    if config.count("indexer_budget") % block:
        config.reject("indexer_budget", "a multiple of indexer_compress_ratio")
    return Indexer(
        heads=config.count("indexer_n_heads"),
        size=config.count("indexer_head_dim"),
        block=block,
        budget=config.count("indexer_budget") // block,
        epsilon=config.number("rms_norm_eps"),
    )


def _ngram_embeddings(config: Config, streams: Streams) -> NgramEmbeddings:
    ends = config.values.get("ple_boundary", config.get("eos_token_id"))
    boundary = ends[0] if isinstance(ends, list) and ends else ends
    if type(boundary) is not int or not 0 <= boundary < config.count("vocab_size"):
        config.reject("eos_token_id", "a token, at which n-grams end")
    if config.count("ngram_size") < 2:
        config.reject("ngram_size", "2 or more")
    return NgramEmbeddings(
        streams=streams,
        longest=config.count("ngram_size"),
        hashes=config.count("heads_per_ngram"),
        width=config.count("ple_embed_dim", config.count("hidden_size")),
        boundary=boundary,
        taps=config.count("ple_conv_kernel_size"),
        constants=config.section("ple_constants").values,
    )


def _decoder(config: Config, feed_forward: Part) -> Decoder:
    if config.count("hc_count") > _MOST_STREAMS:
        config.reject("hc_count", f"at most {_MOST_STREAMS}")
    epsilon = config.number("rms_norm_eps")
    streams = Streams(config.count("hc_count"), config.count("hc_lowrank"), epsilon)
    attention = replace(qwen3_5.attention(config), indexer=_indexer(config))
    gate = config.activation("output_gate_type" if config.get("output_gate_type") else "hidden_act")
    linear = replace(common.delta_net(config), gate=gate)
    mixers: dict[str, Part] = {FULL: attention, INDEXED: attention, LINEAR: linear}
    layers: list[list[Block]] = [
        [
            HyperConnection(streams, "attn_hyper_connection", mixers[kind]),
            HyperConnection(streams, "mlp_hyper_connection", feed_forward),
        ]
        for kind in qwen3_5.layer_kinds(config, mixers)
    ]
    for number, layer in enumerate(layers, 1):
        if number in (config.indices("ple_layer_ids") or []):
            layer.insert(0, _ngram_embeddings(config, streams))
    final = FinalMix(streams, "hyper_connection_mixer")
    return replace(
        common.decoder(config, layers, attention.rope), final=final, streams=streams.count
    )


def qwen4(config: Config) -> Decoder:
    config = config.with_defaults(_DENSE)
    return _decoder(config, common.mlp(config))


def qwen4_moe(config: Config) -> Decoder:
    config = config.with_defaults(_MOE)
    return _decoder(config, qwen3_5.experts(config, config.flag("norm_topk_prob")))
