"""Reads the prompt as the user typed or saved it, in any encoding of Unicode that it marks."""

import json
import sys
from pathlib import Path

from attnmux.errors import InputError

MAX_PROMPT_BYTES = 64 << 20


def read_prompt(prompt: str | None, file: Path | None) -> str:
    """Give one of the two. The file "-" is standard input. A file's line endings become newlines."""
    if prompt is not None and file is None:
        # Bytes that the locale could not decode arrive as surrogates.
        source, data = "--prompt", prompt.encode(errors="surrogateescape")
    elif file is not None and prompt is None:
        source, data = "standard input" if str(file) == "-" else str(file), _read(file)
    else:
        raise InputError("give either --prompt or --prompt-file")
    text = _decode(source, data)
    if not text.strip():
        raise InputError(f"{source} is empty")
    return text if file is None else text.replace("\r\n", "\n").replace("\r", "\n").rstrip()


def _read(file: Path) -> bytes:
    try:
        with sys.stdin.buffer if str(file) == "-" else file.open("rb") as stream:
            data = stream.read(MAX_PROMPT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    if len(data) > MAX_PROMPT_BYTES:
        raise InputError(f"{file} is larger than {MAX_PROMPT_BYTES >> 20} MiB, the limit for a prompt")
    return data


def _decode(source: str, data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not valid text at byte {error.start}; save it as UTF-8") from error
    # An encoding that names its byte order was guessed from NUL bytes, which a binary file has too.
    if "\0" in text or encoding.endswith(("-le", "-be")):
        raise InputError(f"{source} holds NUL bytes, so it is not text; save it as UTF-8")
    return text
