"""`attnmux serve` on loopback, with OpenAI's own client."""

import concurrent.futures
import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
import transformers
from saved_model import assert_one_line, save_chat_model, stock_answer
from small_models import make

from attnmux.hf import compat
from attnmux.hf.batching.manager import why_no_batching

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def command_line(model, port):
    return [sys.executable, "-m", "attnmux", "serve", str(model), "--port", str(port)]


@contextlib.contextmanager
def serving(model, log, *options):
    """Gives a client of a new server, and ends by checking that Ctrl+C stops that server."""
    port = free_port()
    # Python ignores Ctrl+C if its parent did, as a shell's background job does.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    with log.open("w") as file:
        server = subprocess.Popen(
            [*command_line(model, port), *options], stdout=file, stderr=file, preexec_fn=heed
        )
    try:
        deadline = time.monotonic() + 300
        while f"running on http://127.0.0.1:{port}" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{port}/v1"
        with openai.OpenAI(base_url=url, api_key="none", http_client=direct, max_retries=0) as client:
            yield client
        server.send_signal(signal.SIGINT)
        assert server.wait(60) in (0, 130), log.read_text()
    finally:
        server.kill()
        server.wait()


def ask(client, model, text, tokens=8, **options):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(
        model=str(model), messages=messages, max_tokens=tokens, temperature=0, **options
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.mark.slow
def test_a_client_gets_stocks_answers_and_no_other_model(folder, tmp_path):
    other, log = save_chat_model(tmp_path / "other", "mistral"), tmp_path / "log"
    texts = ["hi", "a longer question", "and a third"]
    expected = [stock_answer(folder, f"«{text}:")[:-1] for text in texts]
    with serving(folder, log, "--backend", "sdpa") as client:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            answers = pool.map(functools.partial(ask, client, folder), texts)
        assert [answer.choices[0].message.content for answer in answers] == expected
        chunks = ask(client, folder, texts[0], stream=True)
        assert "".join(x.choices[0].delta.content or "" for x in chunks if x.choices) == expected[0]

        with pytest.raises(openai.BadRequestError) as refusal:
            ask(client, other, "hi")
        assert str(other) in refusal.value.response.text
        events = client.post(
            str(client.base_url.join("/load_model")), body={"model": str(other)}, cast_to=str
        )
        assert '"status": "error"' in events and '"ready"' not in events
    printed = log.read_text()
    assert printed.count("2 of 2 layers served by sdpa") == 1
    assert "attnmux cannot" not in printed and "one at a time" not in printed


@pytest.mark.slow
@pytest.mark.extended
def test_a_model_that_cannot_be_batched(tmp_path):
    model, log = save_chat_model(tmp_path / "model", "olmo_hybrid"), tmp_path / "log"
    with serving(model, log) as client:
        assert ask(client, model, "hi").choices[0].message.content == stock_answer(model, "«hi:")[:-1]
    assert "one at a time" in log.read_text() and "layers served by cpu" in log.read_text()


@pytest.mark.slow
@pytest.mark.extended
def test_the_real_model(smollm, tmp_path):
    with serving(smollm, tmp_path / "log") as client:
        assert "Paris" in ask(client, smollm, "What is the capital of France?", 12).choices[0].message.content
    assert "30 of 30 layers served by cpu" in (tmp_path / "log").read_text()


@pytest.mark.slow
@pytest.mark.extended
def test_an_error_in_the_models_process(tmp_path):
    os.truncate(save_chat_model(tmp_path) / "model.safetensors", 100)
    done = subprocess.run(command_line(tmp_path, free_port()), capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith(
        f"error: cannot serve '{tmp_path}': cannot load the weights"
    )


@pytest.fixture
def run(command):
    return lambda model, *options: command("serve", model, "--port", free_port(), *options)


def test_a_busy_port(command, folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert_one_line(command("serve", folder, "--port", port), f"port {port} of 127.0.0.1 is in use")


def test_bad_arguments(run, folder, tmp_path):
    assert_one_line(run(folder, "--dtype", "int8"), "dtype")
    assert_one_line(run(folder, "--backend", "first=cpu"), "scope")
    assert_one_line(run(tmp_path / "nowhere"), "not a folder")
    transformers.BertConfig(architectures=["BertModel"]).save_pretrained(tmp_path)
    assert_one_line(run(tmp_path), "no language head")


def test_a_missing_package(run, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert_one_line(run(folder), "needs uvicorn: install attnmux with its 'serve' extra")


@pytest.mark.parametrize("gone", [["Serve"], ["ModelLoader", "ModelManager"]])
def test_a_missing_internal(run, folder, gone, monkeypatch):
    monkeypatch.setattr(compat, "internal", compat.internal.__wrapped__)
    for name in gone:
        monkeypatch.setitem(compat.INTERNALS, name, ("cli", ""))
    assert_one_line(run(folder), f"serve cannot run: .* has no cli.{gone[0]}")


@pytest.mark.parametrize(
    ("name", "can"), [("llama", True), ("gpt_oss", True), ("qwen3_next", False), ("deepseek_v32", False)]
)
def test_which_models_are_batched(name, can):
    with torch.device("meta"):
        assert (why_no_batching(make(name)) is None) == can
