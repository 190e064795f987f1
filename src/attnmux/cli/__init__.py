"""The `attnmux` command. torch and transformers load only inside a command, so that help is quick."""

import io
import json
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from attnmux.cli.prompts import read_prompt
from attnmux.errors import AttnmuxError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_cache = typer.Typer(no_args_is_help=True, help="What attnmux has stored on this machine.")
app.add_typer(_cache, name="cache")

_Model = Annotated[str, typer.Argument(help="A name on the Hugging Face hub, a folder or a config.json.")]
_Backend = Annotated[str | None, typer.Option(help="Such as sdpa, or prefill=sdpa,decode=cpu.")]
_Dtype = Annotated[str, typer.Option(help="float32, bfloat16, float16, or auto for the model's own.")]
_KvDtype = Annotated[str, typer.Option(help="fp8, int8 or int4 to quantise the cache.")]
_Device = Annotated[str, typer.Option(help="A torch device.")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]


@app.callback()
def _commands() -> None:
    """Attention over a paged KV cache, on the fastest backend that is right for it."""


@app.command("generate")
def _generate(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")],
    prompt: Annotated[str | None, typer.Option(help="The user's message.")] = None,
    prompt_file: Annotated[
        Path | None, typer.Option(help="A text file with it; - for standard input.")
    ] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="An image file to show before the message. May be repeated.")
    ] = None,
    backend: _Backend = None,
    dtype: _Dtype = "auto",
    kv_dtype: _KvDtype = "auto",
    device: _Device = "cpu",
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[
        float, typer.Option(min=0, help="Above 0, sample instead of decoding greedily.")
    ] = 0,
    compare: Annotated[bool, typer.Option("--compare", help="Also run stock transformers.")] = False,
) -> None:
    """Stream a model's answer to standard output. The selection and the speed go to standard error."""
    text = read_prompt(prompt, prompt_file)
    images = []
    if image:
        from attnmux.cli.images import read_image

        images = [read_image(file) for file in image]
    _need_transformers()
    from attnmux.cli.generate import generate

    generate(model, text, images, backend, dtype, kv_dtype, device, max_new_tokens, temperature, compare)


@app.command("doctor")
def _doctor(as_json: _Json = False) -> None:
    """Report the hardware, the settings and each backend's state. Paste this into a bug report."""
    from attnmux.cli import doctor

    _finish(doctor.examine(), doctor.show, as_json)


@app.command("explain")
def _explain(
    model: _Model,
    platform: Annotated[str | None, typer.Option(help="Hardware that is not here, such as h100.")] = None,
    device: Annotated[str | None, typer.Option(help="A torch device.", show_default="cpu")] = None,
    backend: _Backend = None,
    dtype: _Dtype = "auto",
    kv_dtype: _KvDtype = "auto",
    as_json: _Json = False,
) -> None:
    """Say what would serve each of a model's layers, and why nothing else would. Reads no weights."""
    _need_transformers()
    from attnmux.cli import explain

    _finish(explain.explain(model, platform, device, backend, dtype, kv_dtype), explain.show, as_json)


@app.command("tune")
def _tune(
    model: _Model,
    device: _Device = "cpu",
    dtype: _Dtype = "auto",
    kv_dtype: _KvDtype = "auto",
    context: Annotated[int, typer.Option(min=2, max=1 << 24, help="Tokens in each sequence.")] = 2048,
    batch: Annotated[int, typer.Option(min=1, max=4096, help="Sequences that decode together.")] = 4,
    as_json: _Json = False,
) -> None:
    """Time the backends, layouts and page sizes for a model on this machine. Selection then follows."""
    _need_transformers()
    from attnmux.cli import tune

    _finish(tune.tune(model, device, dtype, kv_dtype, context, batch), tune.show, as_json)


@app.command("bench")
def _bench(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A name on the Hugging Face hub, a folder or a config.json, to race its own shapes.",
            show_default="standard workloads",
        ),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Only the workloads whose names start so. May be repeated.")
    ] = None,
    device: _Device = "cpu",
    dtype: Annotated[
        str, typer.Option(help="float32, bfloat16, float16, or auto: the model's own, else bfloat16.")
    ] = "auto",
    kv_dtype: _KvDtype = "auto",
    plot: Annotated[Path | None, typer.Option(help="Also draw a chart in this .svg or .png file.")] = None,
    as_json: _Json = False,
) -> None:
    """Race the backends against torch and other installed kernels, after checking their outputs."""
    from attnmux.bench import chart

    if plot is not None:
        chart.check_possible(plot)
    if model is not None:
        _need_transformers()
    from attnmux.bench.command import bench
    from attnmux.bench.display import show

    _finish(bench(model, only or [], device, dtype, kv_dtype, plot), show, as_json)


@app.command("check")
def _check(
    backend: Annotated[str | None, typer.Option(help="Only this one.", show_default="all")] = None,
    device: _Device = "cpu",
    as_json: _Json = False,
) -> None:
    """Compare backends with the reference, for every family that they declare."""
    from attnmux.cli import check

    _finish(check.check(backend, device), check.show, as_json)


@_cache.command("clear")
def _clear(as_json: _Json = False) -> None:
    """Forget the probes' verdicts, the plugins' declarations and the results of tune."""
    from attnmux.cli import cache

    _finish(cache.clear(), cache.show, as_json)


def _need_transformers() -> None:
    try:
        import attnmux.hf  # noqa: F401
    except ImportError as error:
        raise AttnmuxError(str(error)) from error


def _finish(report: dict[str, Any], show: Callable[[dict[str, Any]], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show(report)
    raise typer.Exit(0 if report.get("ok", True) else 1)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An answer may not fit the terminal's encoding.
    warnings.showwarning = _show_warning
    try:
        app()
    except AttnmuxError as error:
        message = " ".join(str(error).split())
        if "--json" in sys.argv:
            print(json.dumps({"ok": False, "error": message}))
        sys.exit(f"error: {message}")
