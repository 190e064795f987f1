"""Parsing what the caller and the environment ask for into one `Request`."""

from typing import NamedTuple

from attnmux.options import (
    MAX_PAGE_SIZE,
    flag,
    fold,
    parse_layout,
    positive_int,
    strict_mode,
    validate_mode,
    variable,
)
from attnmux.selection.names import Wishes, read_wishes


class Options(NamedTuple):
    """The options of `build` and `select`, as the caller passed them.

    Attributes:
        needs_gpu_kernel: Whether it is a SelectionError that a generic backend, such as sdpa, would serve on
            a GPU without being named. It is for a caller that has something faster to fall back on.
    """

    backend: str | None = None
    layout: str | None = None
    page_size: int | str | None = None
    strict: bool | None = None
    validate: bool | None = None
    needs_gpu_kernel: bool = False
    max_decode_len: int = 1
    share_prefixes: bool = False


class Request(NamedTuple):
    """The options and the environment's variables, checked and combined.

    Attributes:
        wishes: The backends that are named and excluded.
        layout: The layout from the argument, which nothing can overrule.
        variable_layout: The layout from ATTNMUX_KV_LAYOUT, which a named backend can overrule.
        tunable_layout: Whether tuning may change the layout. It takes an explicit "auto", since the caller's
            code may rely on the shape of its cache.
        tunable_page_size: The same for the page size.
        features: Those that a batch needs, on top of those of the spec.
        needs_gpu_kernel, max_decode_len, share_prefixes: As in `Options`.
    """

    wishes: Wishes
    layout: str | None
    page_size: int | None
    validate: bool | None
    strict: bool = False
    variable_layout: str | None = None
    tunable_layout: bool = False
    tunable_page_size: bool = False
    features: tuple[str, ...] = ()
    needs_gpu_kernel: bool = False
    max_decode_len: int = 1
    share_prefixes: bool = False


def read_request(family: str, options: Options) -> Request:
    """Raises InputError for an invalid option or variable."""
    backend, layout, page_size, strict, validate, needs_gpu_kernel, max_decode_len, share_prefixes = options
    from_variable = variable("ATTNMUX_KV_LAYOUT") if _is_auto(layout) else None
    return Request(
        wishes=read_wishes(family, backend),
        layout=None if _is_auto(layout) else parse_layout("layout", layout),
        variable_layout=None if _is_auto(from_variable) else parse_layout("ATTNMUX_KV_LAYOUT", from_variable),
        page_size=None if _is_auto(page_size) else positive_int("page_size", page_size, MAX_PAGE_SIZE),
        strict=strict_mode(strict),
        validate=validate_mode(validate),
        tunable_layout=layout is not None and _is_auto(layout) and _is_auto(from_variable),
        tunable_page_size=page_size is not None and _is_auto(page_size),
        needs_gpu_kernel=needs_gpu_kernel,
        max_decode_len=positive_int("max_decode_len", max_decode_len),
        share_prefixes=flag("share_prefixes", share_prefixes),
    )


def _is_auto(value: object) -> bool:
    return value is None or (isinstance(value, str) and fold(value) == "auto")
