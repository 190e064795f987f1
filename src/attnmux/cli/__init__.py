"""The `attnmux` command. torch and transformers load only inside a command, so that help is quick."""

import io
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from attnmux.cli.prompts import read_prompt
from attnmux.errors import AttnmuxError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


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
    backend: Annotated[str | None, typer.Option(help="Such as sdpa, or prefill=sdpa,decode=cpu.")] = None,
    dtype: Annotated[
        str, typer.Option(help="float32, bfloat16, float16, or auto for the model's own.")
    ] = "auto",
    kv_dtype: Annotated[str, typer.Option(help="fp8, int8 or int4 to quantise the cache.")] = "auto",
    device: Annotated[str, typer.Option(help="A torch device.")] = "cpu",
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
    try:
        import attnmux.hf  # noqa: F401
    except ImportError as error:
        raise AttnmuxError(str(error)) from error
    from attnmux.cli.generate import generate

    generate(model, text, images, backend, dtype, kv_dtype, device, max_new_tokens, temperature, compare)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An answer may not fit the terminal's encoding.
    warnings.showwarning = _show_warning
    try:
        app()
    except AttnmuxError as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
