"""Runs the real engine. This module is imported only in the processes that `conftest.py` starts."""

import contextlib
import inspect
import pkgutil
import sys
from dataclasses import dataclass, field
from unittest import mock

import vllm
from vllm.compilation import backends
from vllm.config import VllmConfig
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends import registry

from cann_ops_tilelang.integrations.vllm import _config, _metadata


@dataclass
class Watched:
    """What a worker did after it had started."""

    drafts: list = field(
        default_factory=list
    )  # of the first request, in each step of the last batch
    divided_steps: int = 0


def watch(worker):
    """Also makes it an error to need another kernel."""
    watched, speculator = Watched(), worker.model_runner.speculator
    worker.watched = watched
    if "cann_ops_tilelang._cuda.gpu" in sys.modules:
        del sys.modules["cann_ops_tilelang._cuda.gpu"].index

    def keep_rows(*args, stock=_metadata._keep_rows):
        watched.divided_steps += 1
        stock(*args)

    def propose(*args, **kwargs):
        drafts = type(speculator).propose(speculator, *args, **kwargs)
        watched.drafts.append(drafts[0].tolist())
        return drafts

    _metadata._keep_rows = keep_rows
    if speculator is not None:
        speculator.propose = propose


def forget_drafts(worker):
    worker.watched.drafts.clear()


def report(worker):
    return vars(worker.watched) | {
        "model": type(worker.get_model()).__module__,
        "modules": set(sys.modules),
    }


def generate(path, batches, options, new_tokens=8, prompt_logprobs=False, portable=False):
    """Each batch is a list of prompts, and starts when the one before has ended.

    `prompt_logprobs` is for the first batch only, as it keeps a request from the cached prefixes.
    """
    with mock.patch.object(_config, "_needs_portable_model", return_value=portable):
        llm = vllm.LLM(str(path), disable_log_stats=False, **options)
    llm.collective_rpc(watch)
    requests = []
    for prompts in batches:
        llm.collective_rpc(forget_drafts)
        sampling = vllm.SamplingParams(
            temperature=0,
            max_tokens=new_tokens,
            detokenize=False,
            logprobs=0,
            prompt_logprobs=0 if prompt_logprobs and not requests else None,
        )
        inputs = [{"prompt_token_ids": each} for each in prompts]
        requests += map(_describe, llm.generate(inputs, sampling, use_tqdm=False))
    counters = {each.name: each.value for each in llm.get_metrics() if hasattr(each, "value")}
    return {"requests": requests, "counters": counters} | llm.collective_rpc(report)[0]


def generate_in_pieces(*args, **kwargs):
    """`generate`, and the ops at which vLLM cut the graph of `torch.compile`."""
    cuts = set()

    def split_graph(*args, stock=backends.split_graph, **kwargs):
        whole, pieces = stock(*args, **kwargs)
        for piece in pieces:
            if piece.is_splitting_graph:
                cuts.update(str(node.target) for node in piece.graph.graph.nodes)
        return whole, pieces

    with mock.patch.object(backends, "split_graph", split_graph):
        return generate(*args, **kwargs), cuts


def _describe(output):
    (completion,) = output.outputs
    tokens = [*output.prompt_token_ids, *completion.token_ids]
    rows = [*(output.prompt_logprobs or [None])[1:], *completion.logprobs]
    return {
        "tokens": tokens,
        "prompt_length": len(output.prompt_token_ids),
        "log_probabilities": [
            row[token].logprob for row, token in zip(rows, tokens[-len(rows) :], strict=True)
        ],
        "cached": output.num_cached_tokens,
    }


def _configure(path, options, capability=None):
    """The configuration that the workers would get, on a GPU of this capability if one is given."""
    with contextlib.ExitStack() as stack:
        if capability is not None:
            gpu = stack.enter_context(mock.patch.object(_config, "current_platform"))
            gpu.get_device_capability.return_value = DeviceCapability(*capability)
        return vllm.EngineArgs(str(path), **options).create_engine_config()


def refusal(path, options):
    """The message with which a configuration is refused."""
    try:
        _configure(path, options)
    except (TypeError, ValueError) as error:
        return str(error)
    return "nothing was refused"


def model_and_cache(path, options, capability):
    config = _configure(path, options, capability)
    overrides = config.model_config.model_class_overrides
    return overrides.get(config.model_config.architecture), config.cache_config.cache_dtype


def as_release(version, has_named_backends, path, options):
    """What choosing us says in another release of vLLM, after that has configured an engine."""
    vllm.__version__ = version
    if not has_named_backends:
        del registry.register_backend
    stock = VllmConfig.try_verify_and_update_config
    with mock.patch("logging.Logger.warning") as warning:
        load_general_plugins()
    assert VllmConfig.try_verify_and_update_config is stock
    _configure(path, options)
    try:
        registry.AttentionBackendEnum["CANN_SPARSE_MLA"].get_class()
    except ImportError as error:
        return str(error)
    except ValueError:
        return warning.call_args.args[0]
    return "nothing was refused"


def source_of(name):
    return inspect.getsource(pkgutil.resolve_name(name))
