"""The order of a page's axes: tokens (N), heads (H) and channels (D)."""

from attnmux.options import one_of

LAYOUTS = ("NHD", "HND")
MAX_PAGE_SIZE = 1 << 20
DEFAULT_PAGE_SIZE = 16


def parse_layout(what: str, name: object) -> str:
    return one_of(what, name, {layout: layout for layout in LAYOUTS})


def page_shape(layout: str, page_size: int, heads: int, dim: int) -> tuple[int, int, int]:
    return (page_size, heads, dim) if layout == "NHD" else (heads, page_size, dim)
