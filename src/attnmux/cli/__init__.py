"""The `attnmux` command: its options, and the printing of results.

Each command but `generate` and `serve` calls one function that returns a report, which is a dict that can be
written as JSON. `reports` prints it otherwise. torch and transformers are imported only inside a command, so
that help is quick and `doctor` works without them.
"""

import io
import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from attnmux.cli import reports
from attnmux.cli.terminal import escape_library_output, progress_bar
from attnmux.errors import AttnmuxError, escaped
from attnmux.generation.prompts import read_prompt

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
_cache = typer.Typer(no_args_is_help=True, help="Manage the results that attnmux has stored on this machine.")
app.add_typer(_cache, name="cache")

_MODEL = "A name on the Hugging Face hub, a model's folder or a config.json."
_Model = Annotated[str, Argument(help=_MODEL)]
_Backend = Annotated[
    str | None, Option(help="The backend to use, such as sdpa, or by phase: prefill=sdpa,decode=cpu.")
]
_Dtype = Annotated[str, Option(help="float32, bfloat16, float16, or auto for the model's own.")]
_FastDtype = Annotated[
    str | None,
    Option(help="float32, bfloat16, float16, or auto for the model's own.", show_default="the fastest"),
]
_Verbose = Annotated[bool, Option("--verbose", help="Say what serves each layer, and why.")]
_KvDtype = Annotated[str, Option(help="fp8, int8 or int4 quantises the KV cache; auto does not.")]
_Device = Annotated[str, Option(help="A torch device, such as cpu or cuda:0.")]
_Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]


@app.callback()
def _commands() -> None:
    """Attention for LLM inference, over a paged KV cache.

    A backend is one implementation of attention, such as attnmux's CPU kernels or FlashAttention. attnmux
    selects one for prefill and one for decode: in a fixed order of priority, or by the timings of `tune`.
    """


@app.command("generate")
def _generate(
    model: Annotated[str, Argument(help="A name on the Hugging Face hub, or a model's or a LoRA's folder.")],
    prompt: Annotated[str | None, Option(help="The message to answer.")] = None,
    prompt_file: Annotated[Path | None, Option(help="Read the message from a file; - means stdin.")] = None,
    image: Annotated[list[Path] | None, Option(help="An image file for the model. May be repeated.")] = None,
    backend: _Backend = None,
    dtype: _FastDtype = None,
    kv_dtype: _KvDtype = "auto",
    device: _Device = "cpu",
    max_new_tokens: Annotated[int, Option(min=1, help="The most tokens that the answer may have.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 decodes greedily; more than 0 samples.")] = 0,
    compare: Annotated[bool, Option("--compare", help="Also run and time transformers alone.")] = False,
    verbose: _Verbose = False,
) -> None:
    """Answer a prompt with a transformers model whose attention runs on attnmux.

    Give either `--prompt` or `--prompt-file`. The answer streams to standard output. The selected backends
    and the speed go to standard error.
    """
    text = read_prompt(prompt, prompt_file)
    images = []
    if image:
        from attnmux.generation.images import read_image

        images = [read_image(file) for file in image]
    _require_transformers()
    from attnmux.cli.generate import generate

    generate(
        model, text, images, backend, dtype, kv_dtype, device, max_new_tokens, temperature, compare, verbose
    )


@app.command("serve")
def _serve(
    model: Annotated[str, Argument(help="A name on the Hugging Face hub, or a model's folder.")],
    host: Annotated[
        str, Option(help="The address to listen on. The default is this machine alone.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    backend: _Backend = None,
    dtype: _FastDtype = None,
    device: _Device = "cpu",
    cache_tokens: Annotated[
        int | None,
        Option(
            min=512, help="Tokens in the KV cache, which all requests share.", show_default="16384 on a CPU"
        ),
    ] = None,
    verbose: _Verbose = False,
) -> None:
    """Serve one model with OpenAI's API, until Ctrl+C.

    This is transformers' own server with its continuous batching, and the model's attention runs on attnmux.
    It has no authentication.
    """
    _require_transformers()
    from attnmux.cli.serve import serve

    serve(model, host, port, backend, dtype, device, cache_tokens, verbose)


@app.command("doctor")
def _doctor(as_json: _Json = False) -> None:
    """Report on the hardware, the settings and each backend. Paste this into a bug report.

    Each backend is tried on small inputs in a child process. Each problem is printed with the command that
    would mend it, and makes the exit code 1.
    """
    from attnmux.diagnostics.doctor import diagnose

    with progress_bar() as progress:
        report = diagnose(progress)
    _finish(report, reports.show_doctor, as_json)


@app.command("explain")
def _explain(
    model: _Model,
    platform: Annotated[str | None, Option(help="Answer for other hardware, such as h100.")] = None,
    device: Annotated[str | None, Option(help="A torch device of this machine.", show_default="cpu")] = None,
    backend: _Backend = None,
    dtype: _Dtype = "auto",
    kv_dtype: _KvDtype = "auto",
    as_json: _Json = False,
) -> None:
    """Say which backend would serve each of a model's layers, and why no other would.

    It also gives the size of the KV cache. Only the model's config is read, and no weights.
    """
    _require_transformers()
    from attnmux.diagnostics.explain import explain

    _finish(explain(model, platform, device, backend, dtype, kv_dtype), reports.show_explain, as_json)


@app.command("tune")
def _tune(
    model: _Model,
    device: _Device = "cpu",
    dtype: _Dtype = "auto",
    kv_dtype: _KvDtype = "auto",
    context: Annotated[int, Option(min=2, max=1 << 24, help="Tokens in each timed sequence.")] = 2048,
    batch: Annotated[int, Option(min=1, max=4096, help="Sequences that decode together.")] = 4,
    as_json: _Json = False,
) -> None:
    """Time the backends, cache layouts and page sizes for a model, and store the timings.

    From then on, this model's layers get the backends that were fastest, on the same device and with the same
    dtypes. Run it on an idle machine. `attnmux cache clear` removes the timings.
    """
    _require_transformers()
    from attnmux.bench.tune import tune

    with progress_bar() as progress:
        report = tune(model, device, dtype, kv_dtype, context, batch, progress)
    _finish(report, reports.show_tune, as_json)


@app.command("bench")
def _bench(
    model: Annotated[str | None, Argument(help=_MODEL, show_default="standard workloads")] = None,
    only: Annotated[
        list[str] | None, Option(help="Only the workloads whose names start with this. May be repeated.")
    ] = None,
    device: _Device = "cpu",
    dtype: Annotated[str, Option(help="float32, bfloat16, float16, or auto: MODEL's, or bfloat16.")] = "auto",
    kv_dtype: _KvDtype = "auto",
    plot: Annotated[Path | None, Option(help="Also draw a chart in this .svg or .png file.")] = None,
    as_json: _Json = False,
) -> None:
    """Time attnmux's backends against torch and other installed attention kernels.

    A workload is one layer's call on one batch, such as decode-32x1024 or prefill-2048. With MODEL, the
    workloads have that model's shapes. Each output is checked before it is timed, and no timing is stored.
    """
    from attnmux.bench import chart

    if plot is not None:
        chart.check_possible(plot)
    if model is not None:
        _require_transformers()
    from attnmux.bench.benchmark import benchmark

    with progress_bar() as progress:
        report = benchmark(model, only or [], device, dtype, kv_dtype, progress)
    try:
        if plot is not None:
            chart.plot(report, plot)
    except AttnmuxError as error:  # The times are still worth printing.
        report |= {"ok": False, "error": str(error)}
    _finish(report, reports.show_bench, as_json)


@app.command("check")
def _check(
    backend: Annotated[str | None, Option(help="Test only this backend.", show_default="all")] = None,
    device: _Device = "cpu",
    as_json: _Json = False,
) -> None:
    """Test backends against the float64 reference, on random batches.

    The cases cover each family of attention, feature and dtype that a backend declares. A failed case makes
    the exit code 1.
    """
    from attnmux.diagnostics.check import check

    with progress_bar() as progress:
        report = check(backend, device, progress)
    _finish(report, reports.show_check, as_json)


@_cache.command("clear")
def _clear(as_json: _Json = False) -> None:
    """Remove what attnmux has stored on this machine.

    That is the results of testing backends before their first use, what plugins have declared, and the
    timings of `tune`. The first two are found again when they are needed.
    """
    from attnmux.selection import disk_cache

    try:
        report = {"folder": str(disk_cache.folder()), "removed": disk_cache.clear()}
    except OSError as error:
        raise AttnmuxError(f"cannot remove {error.filename}: {error.strerror}") from error
    _finish(report, reports.show_cleared, as_json)


def _require_transformers() -> None:
    """The import's own error says what to install."""
    try:
        import attnmux.hf  # noqa: F401
    except ImportError as error:
        raise AttnmuxError(str(error)) from error


def _finish(report: dict[str, Any], show: Callable[[dict[str, Any]], None], as_json: bool) -> None:
    """Print the report, and exit with code 1 if it is not "ok"."""
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
    raise typer.Exit(0 if report.get("ok", True) else 1)


def main() -> None:
    """Run the command in `sys.argv`. An AttnmuxError becomes one line and exit code 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An answer may not fit the terminal's encoding.
    escape_library_output()
    try:
        app()
    except AttnmuxError as error:
        message = " ".join(str(error).split())
        if "--json" in sys.argv:
            print(json.dumps({"ok": False, "error": message}))
        sys.exit(f"error: {message}")
    except Exception:  # This is a fault of ours or of a library, whose message may quote anything.
        sys.exit(escaped(traceback.format_exc().rstrip()))
