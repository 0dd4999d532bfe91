"""Time prefill and decoding in vLLM on a GPU, with its own back end and with ours.

    python tools/time_vllm.py

The model is four layers of DeepSeek-V3.2 with random weights, as one of eight tensor-parallel ranks
has them: 16 heads, the whole indexer and an eighth of the MLP. The cache is FP8, and a prefill runs
in chunks of 8,192. The engines start side by side, and then take turns. A figure is the median of
an engine's turns. So small a model's decoding step is bound by the host, whose speed varies, so
those turns are short and many, and all on one core.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# vLLM would report usage, and open a socket to a public address to find its own.
LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}

VOCABULARY, CHUNK, LONGEST = 1024, 8192, 131_072
DECODING = (1, LONGEST), (8, 32_768), (64, 8192)  # requests, and the tokens of each
PREFILL_TURNS, DECODING_TURNS, STEPS = 3, 25, 15

MODEL = {
    "num_hidden_layers": 4,
    "first_k_dense_replace": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "intermediate_size": 18_432 // 8,
    "vocab_size": VOCABULARY,
    "architectures": ["DeepseekV32ForCausalLM"],
    "dtype": "bfloat16",
}


def ours(**settings: int) -> dict[str, Any]:
    return {
        "attention_backend": "CANN_SPARSE_MLA",
        "additional_config": {"cann_ops_tilelang": settings},
    }


ENGINES = {
    # That option spares vLLM's back end FlashAttention 3, for prompts of up to 2,048 tokens.
    "stock": {
        "attention_backend": "FLASHMLA_SPARSE",
        "attention_config": {"sparse_mla_force_mqa": True},
    },
    "exact": ours(),
    "candidate_topk=8192": ours(candidate_topk=8192),
    "block_topk=128": ours(block_topk=128),
}


def start(model: str, options: dict[str, Any]) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that `step` is the engine's own
    import vllm

    return vllm.LLM(
        model,
        load_format="dummy",
        skip_tokenizer_init=True,
        kv_cache_dtype="fp8_ds_mla",
        kv_cache_memory_bytes=3 * 2**30,
        gpu_memory_utilization=0.1,
        enable_prefix_caching=False,
        max_model_len=LONGEST + 1024,
        max_num_batched_tokens=CHUNK,
        max_num_seqs=64,
        kernel_config={"enable_jit_warmup": False},
        **options,
    ).llm_engine


def add_requests(engine: Any, count: int, length: int, new_tokens: int) -> list[str]:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    sampling = SamplingParams(
        temperature=0,
        max_tokens=new_tokens,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
    return [
        engine.add_request(
            str(each),
            {"prompt_token_ids": random.Random(each).choices(range(VOCABULARY), k=length)},
            sampling,
        )
        for each in range(count)
    ]


def prefill_seconds(engine: Any) -> float:
    add_requests(engine, 1, LONGEST, new_tokens=1)
    began = time.perf_counter()
    while engine.has_unfinished_requests():
        engine.step()
    return time.perf_counter() - began


def step_seconds(engine: Any) -> float:
    times = []
    for _ in range(STEPS):
        began = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def figures(engine: Any, in_turns: Callable[..., float]) -> Iterator[str]:
    prefill_seconds(engine)  # vLLM's own kernels compile
    yield f"{in_turns(prefill_seconds, PREFILL_TURNS):.3f} s"
    for count, length in DECODING:
        requests = add_requests(engine, count, length, new_tokens=1024)
        for _ in range(count * length // CHUNK + 20):  # until every request decodes
            engine.step()
        yield f"{1e3 * in_turns(step_seconds, DECODING_TURNS):.2f} ms"
        engine.abort_request(requests, internal=True)


def measure(name: str, model: str, everyone: Any, gpu: Any, rows: Any) -> None:
    def in_turns(seconds: Callable[[Any], float], count: int) -> float:
        turns = []
        for _ in range(count):
            everyone.wait()
            with gpu:
                os.sched_setaffinity(0, {max(cores)})
                turns.append(seconds(engine))
                os.sched_setaffinity(0, cores)
        everyone.wait()
        return statistics.median(turns)

    cores = os.sched_getaffinity(0)
    try:
        engine = start(model, ENGINES[name])
        rows[name] = list(figures(engine, in_turns))
    except BaseException:
        everyone.abort()
        raise


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    names = list(dict.fromkeys(parser.parse_args().engines))
    os.environ.update(LOCAL_ONLY)
    from transformers import DeepseekV32Config

    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as model, context.Manager() as manager:
        Path(model, "config.json").write_text(json.dumps(DeepseekV32Config(**MODEL).to_dict()))
        shared = manager.Barrier(len(names)), manager.Lock(), (rows := manager.dict())
        processes = [context.Process(target=measure, args=(name, model, *shared)) for name in names]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        steps = [f"Step, {count} x {length:,}" for count, length in DECODING]
        header = ["Back end", f"Prefill, {LONGEST:,}", *steps]
        for row in header, ["---"] * len(header), *([name, *rows[name]] for name in names):
            print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
