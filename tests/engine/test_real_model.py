"""SmolLM2-135M: behind `vllm serve` on loopback, and on two ranks."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import pytest

from engines import NEW_TOKENS, OPTIONS, SETTINGS, TOP, largest_difference, start, tokens_of
from real_models import SENTENCE, SMOLLM2

# Its logits reach 30, where BF16 has steps of an eighth.
TOLERANCE = 0.25


@pytest.fixture(scope="module")
def model():
    if SMOLLM2.snapshot() is None:
        pytest.skip(f"{SMOLLM2.repository} is not in the Hugging Face cache")
    return str(SMOLLM2.snapshot())


@pytest.fixture(scope="module")
def prompts(model):
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(model)(SENTENCE).input_ids
    return [tokens[:7], tokens[:30]]


@pytest.fixture(scope="module")
def expected(model, prompts):
    with start(model, plugin=False, enforce_eager=True) as engine:
        return engine.run([prompts])[0]


def ask(port, path, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=200)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        text = response.read()
    assert response.status == 200, text
    return json.loads(text or "null")


@contextmanager
def served(model, log):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        model,
        "--host=127.0.0.1",
    ]
    options = OPTIONS | {"port": port, "additional_config": {"tilepipe": SETTINGS}}
    for name, value in options.items():
        flag, text = name.replace("_", "-"), value if isinstance(value, str) else json.dumps(value)
        command.append(f"--no-{flag}" if value is False else f"--{flag}={text}")
    # The second lets us ask the worker what it has run.
    environment = os.environ | {
        "VLLM_PLUGINS": "cpu_platform,tilepipe",
        "VLLM_SERVER_DEV_MODE": "1",
    }
    with log.open("w") as file:
        server = subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        for _ in range(1000):
            assert server.poll() is None, log.read_text()
            if "Application startup complete" in log.read_text():
                break
            time.sleep(0.5)
        yield port
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_request_is_answered_through_the_plugin(model, prompts, expected, tmp_path):
    request = {"max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": TOP}
    request |= {"ignore_eos": True, "return_tokens_as_token_ids": True}
    with served(model, tmp_path / "log") as port:
        ask(port, "/collective_rpc", {"method": "start_recording"})
        replies = [ask(port, "/v1/completions", request | {"prompt": each}) for each in prompts]
        (calls,) = ask(port, "/collective_rpc", {"method": "stop_recording"})["results"]
    log = (tmp_path / "log").read_text()
    assert log.count("tilepipe: 30 dense blocks: `layer` up to 64 tokens\n") == 1
    assert calls.count(["layer", 30]) == 30
    assert calls.count(["layer", 1]) == 30 * len(prompts) * (NEW_TOKENS - 1)

    def number(token):
        return int(token.removeprefix("token_id:"))

    answers = [
        [
            (number(token), {number(each): value for each, value in top.items()})
            for token, top in zip(steps["tokens"], steps["top_logprobs"], strict=True)
        ]
        for steps in (reply["choices"][0]["logprobs"] for reply in replies)
    ]
    assert largest_difference(answers, expected) < TOLERANCE


def test_two_ranks_each_run_their_layers(model, prompts, expected):
    """Its nine heads cannot be halved, so the ranks form a pipeline."""
    with start(model, pipeline_parallel_size=2) as engine:
        answers, ranks = engine.run([prompts])
    assert engine.lines == 2 * ["tilepipe: 15 dense blocks: `layer` up to 64 tokens"]
    assert all(tokens_of(calls, "layer") for calls in ranks)
    assert largest_difference(answers, expected) < TOLERANCE
