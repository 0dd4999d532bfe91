"""`vllm serve` over loopback, on the CPU."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest

from tests.integrations.vllm import checkpoints
from tests.integrations.vllm.checks import assert_exact, on_cpu
from tests.integrations.vllm.inputs import CROWDED, CROWDED_OPTIONS, options

pytestmark = on_cpu


@contextlib.contextmanager
def served(path, given, environment):
    """Yields a function that sends a request and returns the answer's body."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(path)]
    for name, value in (given | {"host": "127.0.0.1", "port": port}).items():
        command.append(f"--{name.replace('_', '-')}")
        if value is not True:
            command.append(json.dumps(value) if isinstance(value, dict) else str(value))

    def ask(route, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 600)) as connection:
            method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, route, text, {"Content-Type": "application/json"})
            return connection.getresponse().read().decode()

    with subprocess.Popen(command, env=environment, start_new_session=True) as server:
        try:
            deadline = time.monotonic() + 600
            while not _answers(ask):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.5)
            yield ask
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def _answers(ask):
    with contextlib.suppress(ConnectionError):
        ask("/health")
        return True
    return False


@pytest.mark.parametrize(("family", "ranks"), [("deepseek_v32", 1), ("glm_moe_dsa", 2)])
def test_completions_after_a_preemption(environment, tmp_path, family, ranks):
    checkpoint = checkpoints.save(tmp_path, family, "cpu")
    given = options("cpu", tensor_parallel_size=ranks, **CROWDED_OPTIONS)
    request = {"prompt": CROWDED, "max_tokens": 8, "temperature": 0, "logprobs": 0}
    request |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    with served(
        checkpoint.path, given, environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    ) as ask:
        answer, metrics = json.loads(ask("/v1/completions", request)), ask("/metrics")
    assert float(re.search(r"^vllm:num_preemptions_total\S* (.*)", metrics, re.M)[1]) > 0
    requests = [
        {
            "tokens": prompt + choice["token_ids"],
            "prompt_length": len(prompt),
            "log_probabilities": choice["logprobs"]["token_logprobs"],
        }
        for prompt, choice in zip(CROWDED, answer["choices"], strict=True)
    ]
    assert_exact(checkpoint, requests)
