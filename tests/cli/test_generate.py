"""`attnmux generate`, on a small model in a folder and on the real one."""

import functools
import io
import os
import re
import shutil
import subprocess
import sys

import pytest
import transformers
from PIL import ExifTags, Image
from safetensors.torch import load_file, save_file
from saved_model import assert_one_line, save_chat_model, stock_answer
from small_models import make

from attnmux.cli import generate
from attnmux.generation import images, products, prompts, speed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(command):
    return functools.partial(command, "generate")


def test_the_answer_is_greedy_templated_and_alone_on_stdout(run, folder):
    code, out, err = run(folder, "--prompt", "[b]hi[/b]", "--max-new-tokens", 8, "--compare")
    assert (code, out) == (0, stock_answer(folder, "«[b]hi[/b]:"))
    selection, _, _, comparison = err.splitlines()
    assert selection == "2 of 2 layers served by cpu, in float32 on cpu; --verbose says why"
    assert comparison.endswith("the answers are the same")
    for who in ("attnmux", "transformers"):
        assert re.search(rf"{who}: +prefill 11 tokens at [\d,]+ tokens/s, decode 7 at [\d,.]+ tokens/s", err)


def test_a_comparison_times_no_call_that_is_the_first_of_its_shapes(run, folder, monkeypatch):
    """A GPU compiles at such a call."""
    calls, stock = [], generate.timed_generate

    def noting(model, prompt, streamer=None, **options):
        calls.append((model.config._attn_implementation, prompt.shape[1], options["max_new_tokens"]))
        return stock(model, prompt, streamer, **options)

    monkeypatch.setattr(generate, "timed_generate", noting)
    assert run(folder, "--prompt", "[b]hi[/b]", "--max-new-tokens", 8, "--compare")[0] == 0
    assert calls == [(name, 11, tokens) for name in ("attnmux", "sdpa") for tokens in (3, 8)]


def test_options_reach_the_selection(run, folder):
    options = ["--backend", "prefill=SDPA,decode=cpuu", "--dtype", "bfloat16", "--device", "cpu", "--verbose"]
    code, _, err = run(folder, "--prompt", "hi", "--max-new-tokens", 1, *options)
    assert code == 0 and "bfloat16 on cpu" in err and "prefill: sdpa (by argument)" in err
    assert err.count("warning: backend 'cpuu'") == 1


def test_only_the_default_dtype_departs_from_the_checkpoints(run, folder, monkeypatch):
    monkeypatch.setattr(speed, "_SMALL_MODEL", 0)
    monkeypatch.setattr(speed, "best_seconds", lambda dtype: (dtype.itemsize, 1))
    _, _, err = run(folder, "--prompt", "hi", "--max-new-tokens", 1)
    assert "in bfloat16 on cpu" in err and "--dtype auto keeps" in err
    _, _, err = run(folder, "--prompt", "hi", "--max-new-tokens", 1, "--dtype", "auto")
    assert "in float32 on cpu" in err and "--dtype auto keeps" not in err


def test_a_comparison_widens_both_prompts_and_no_later_step(run, folder, monkeypatch):
    rows, widened = [], products.widened_linear
    monkeypatch.setattr(
        products, "widened_linear", lambda x, *rest: rows.append(x.shape[1]) or widened(x, *rest)
    )
    monkeypatch.setattr(
        speed, "fastest_methods", lambda _: [products.Method.DEFAULT, products.Method.WIDENED]
    )
    code, _, _ = run(folder, "--prompt", "hello", "--max-new-tokens", 3, "--dtype", "bfloat16", "--compare")
    assert code == 0 and rows == [7] * (2 * 7) * 4  # Each side reads the prompt twice, once to warm up.


def test_a_quantised_cache(run, folder):
    code, _, err = run(folder, "--prompt", "hi", "--max-new-tokens", 3, "--kv-dtype", "INT8KV", "--verbose")
    assert code == 0 and "int8" in err and "warning" not in err


def test_a_temperature_samples(run, folder):
    answers = {run(folder, "--prompt", "hi", "--max-new-tokens", 20, "--temperature", 5)[1] for _ in range(2)}
    assert len(answers) == 2


def test_the_answer_stops_at_the_end_of_the_context(run, folder):
    code, out, err = run(folder, "--prompt", "x" * 59)
    assert (code, len(out)) == (0, 3 + 1) and "room for 3 new tokens" in err


def test_a_model_without_a_chat_template(run, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    _, out, err = run(tmp_path / "base", "--prompt", "hi", "--max-new-tokens", 8)
    assert out == stock_answer(folder, "hi") and "no chat template" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "prompt").write_text("  café\nau lait\n", encoding=encoding, newline=newline)
    assert prompts.read_prompt(None, tmp_path / "prompt") == "  café\nau lait"


@pytest.mark.parametrize(
    ("mode", "stored", "shown"),
    [
        ("RGBA", (9, 9, 9, 0), (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("I;16", 257 * 100, (100, 100, 100)),
        ("1", 1, (255, 255, 255)),
    ],
)
def test_an_image_reads_as_a_viewer_shows_it(tmp_path, mode, stored, shown):
    Image.new(mode, (4, 2), stored).save(tmp_path / "image.tiff")
    assert images.read_image(tmp_path / "image.tiff").getcolors() == [(8, shown)]


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (4, 2)).save(tmp_path / "photo.jpg", exif=exif)
    assert images.read_image(tmp_path / "photo.jpg").size == (2, 4)


def test_a_prompt_from_standard_input(run, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café\n".encode())))
    assert run(folder, "--prompt-file", "-", "--max-new-tokens", 8)[1] == stock_answer(folder, "«café:")


def test_an_answer_that_the_terminal_cannot_show(run, folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path / "model")
    only_e_acute = transformers.GenerationConfig(suppress_tokens=[i for i in range(96) if i != 3])
    only_e_acute.save_pretrained(tmp_path / "model")
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    assert run(tmp_path / "model", "--prompt", "hi", "--max-new-tokens", 2)[0] == 0
    assert terminal.buffer.getvalue() == b"??\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either --prompt or --prompt-file"),
        (["--prompt", "a", "--prompt-file", "b"], "either --prompt or --prompt-file"),
        (["--prompt", " "], "empty"),
        (["--prompt", "caf\udce9"], "not valid text"),
        (["--prompt-file", "no such file"], "cannot read no such file"),
        (["--prompt", "x" * 62], "64 tokens; the model's context is 64"),
        (["--prompt", "x" * 100_000], "more than 128 tokens"),
        (["--prompt", "a", "--dtype", "int8"], "dtype"),
        (["--prompt", "a", "--kv-dtype", "int3"], "--kv-dtype"),
        (["--prompt", "a", "--image", "no such file"], "cannot read no such file"),
        (["--prompt", "a", "--image", "."], "cannot read .: Is a directory"),
        (["--prompt", "a", "--image", __file__], "not an image"),
        (["--prompt", "a", "--image", "https://localhost/a.png"], "not an address"),
        (["--prompt", "a", "--device", "gpu"], "device 'gpu'"),
        (["--prompt", "a", "--backend", "first=cpu"], "scope"),
        (["--prompt", "a", "--temperature", "inf"], "temperature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(run, folder, arguments, cause):
    assert_one_line(run(folder, *arguments), cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("café!".encode("latin-1"), "byte 3"), ("hi".encode("utf-16-le"), "NUL"), (b"x" * 101, "the limit")],
)
def test_bad_prompt_files(run, folder, tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(prompts, "MAX_PROMPT_BYTES", 100)
    (tmp_path / "prompt").write_bytes(content)
    assert_one_line(run(folder, "--prompt-file", tmp_path / "prompt"), cause)


@pytest.mark.parametrize(
    ("lost", "cause"),
    [("*", "no config.json"), ("*.safetensors", "cannot load the weights"), ("tokenizer*", "tokenizer")],
)
def test_an_incomplete_model(run, folder, tmp_path, lost, cause):
    shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns(lost))
    assert_one_line(run(tmp_path / "model", "--prompt", "hi"), cause)


def test_bad_images(run, folder, tmp_path, monkeypatch):
    file = tmp_path / "image.png"
    Image.effect_noise((40, 40), 50).save(file)
    assert_one_line(run(folder, "--prompt", "hi", "--image", file), "llama model, which reads no images")
    file.write_bytes(file.read_bytes()[:200])
    assert_one_line(run(folder, "--prompt", "hi", "--image", file), "cannot read .* truncated")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert_one_line(run(folder, "--prompt", "hi", "--image", file), "more than 1,000 pixels")


def test_a_missing_or_unsuitable_model(run, tmp_path):
    assert_one_line(run(tmp_path / "nowhere", "--prompt", "hi"), "not a folder")
    make("t5").config.save_pretrained(tmp_path)
    assert_one_line(run(tmp_path, "--prompt", "hi"), "decoder-only")


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("LlamaModel", "no language head"),
        ("LlamaForSequenceClassification", "no language head"),
        ("BertModel", "no language head"),
        ("BertForMaskedLM", "no language head"),
        ("BertLMHeadModel", "bert encoder"),
    ],
)
def test_a_model_that_would_write_noise(run, tmp_path, kind, cause):
    getattr(transformers, kind).config_class(architectures=[kind]).save_pretrained(tmp_path)
    assert_one_line(run(tmp_path, "--prompt", "hi"), cause)


def test_a_checkpoint_without_the_weights_of_its_head(run, tmp_path):
    file = save_chat_model(tmp_path, tie_word_embeddings=False) / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(file).items() if "lm_head" not in name}, file)
    message, out, _ = run(tmp_path, "--prompt", "hi")
    assert message.endswith("lacks weights of a language model: lm_head.weight") and out == ""


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("sys.modules['transformers'] = None", "'hf' extra"),
        ("os.environ['HF_HUB_OFFLINE'] = '1'", "cannot load the config of 'no/such-model'"),
    ],
)
def test_the_process_ends_with_one_line(setting, cause):
    program = f"import os, sys; {setting}; from attnmux.cli import main; main()"
    command = [sys.executable, "-c", program, "generate", "no/such-model", "--prompt", "hi"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "") and re.fullmatch(f"error: .*{cause}.*\n", done.stderr)


def test_the_real_model_finds_a_fact_in_a_long_prompt(run, smollm):
    filler = "".join(f"Crate {i} holds {i * 7 % 31} apples. " for i in range(60))
    prompt = f"The keeper of the lighthouse is called Marigold. {filler}What is the keeper called?"
    code, out, err = run(
        smollm, "--prompt", prompt, "--dtype", "float32", "--max-new-tokens", 16, "--compare"
    )
    assert code == 0 and "Marigold" in out and "the answers are the same" in err


@pytest.mark.slow
def test_the_real_model_sees_an_image(run, smolvlm, red_disc, tmp_path):
    # Without its tiles, the image takes a seventeenth of the time.
    shutil.copytree(smolvlm, tmp_path / "model", copy_function=os.symlink)
    processor = transformers.AutoProcessor.from_pretrained(smolvlm, do_image_splitting=False)
    processor.save_pretrained(tmp_path / "processor")
    for file in (tmp_path / "processor").iterdir():
        file.replace(tmp_path / "model" / file.name)
    red_disc.save(tmp_path / "disc.png")
    options = ["--image", tmp_path / "disc.png", "--dtype", "float32", "--max-new-tokens", 6, "--verbose"]
    code, out, err = run(tmp_path / "model", "--prompt", "What colour is the circle?", *options)
    assert code == 0 and "red" in out.lower() and "vision 12" in err
    assert_one_line(run(tmp_path / "model", "--prompt", "<image>?", *options), "refuses this prompt")
