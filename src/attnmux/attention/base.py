"""What every family's call does alike: check, plan once per batch, write, and run each phase's backend."""

import contextlib
from typing import Any, Generic, TypeVar

import torch

from attnmux.attention.dispatch import Dispatch
from attnmux.attention.planner import Planned, Planner
from attnmux.backends.protocol import Backend
from attnmux.batch import Batch, DeviceBatch
from attnmux.compile_op import Named, untraced
from attnmux.errors import InputError
from attnmux.plan import Mode
from attnmux.plan.builders import Recipe
from attnmux.selection import Selection
from attnmux.specs import Spec
from attnmux.tensors import check_tensor, check_writable, share_storage

SpecT = TypeVar("SpecT", bound=Spec)
Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def check_batch(batch: object) -> None:
    if not isinstance(batch, Batch):
        raise InputError(f"batch must be an attnmux.Batch; got {type(batch).__name__}")


def _rows_of(x: object) -> int:
    """Anything but a tensor with rows is refused later, by name."""
    return x.shape[0] if isinstance(x, torch.Tensor) and x.dim() and not x.is_nested else 0


def blank(is_padding: torch.Tensor, result: torch.Tensor, lse: torch.Tensor | None = None) -> None:
    result.masked_fill_(is_padding[:, None, None] if result.dim() == 3 else is_padding[:, None], 0)
    if lse is not None:
        lse.masked_fill_(is_padding[:, None], -torch.inf)


def check_pages(last_page: int, pages: torch.Tensor, what: str = "the cache") -> None:
    if last_page >= pages.shape[0]:
        raise InputError(f"the page table names page {last_page}; {what} has {len(pages)} pages")


def in_out(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    return result if out is None or out is result else out.copy_(result)


def delivered(result: torch.Tensor, out: torch.Tensor | None, lse: torch.Tensor | None) -> Result:
    if out is not None:
        result = in_out(result, out)
    return result if lse is None else (result, lse)


class Attention(Named, Generic[SpecT]):
    """Made by `build`. It keeps no state between calls, so layers and threads can share it."""

    def __init__(
        self, spec: SpecT, device: torch.device, selection: Selection, loaded: dict[str, Backend[Any]]
    ) -> None:
        self._spec, self._device, self._selection = spec, device, selection
        self._take_name()
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._dispatch = Dispatch(selection, device, loaded)
        self._planner = Planner(self._dispatch, device)
        self._prefill, self._decode = self._dispatch.chosen["prefill"], self._dispatch.chosen["decode"]
        self._without_key_ranges = [
            self._dispatch.names[phase] for phase in self._dispatch.without_key_ranges
        ]

    @property
    def spec(self) -> SpecT:
        return self._spec

    @property
    def selection(self) -> Selection:
        return self._selection

    @property
    def layout(self) -> str:
        return self._selection.layout

    @property
    def page_size(self) -> int:
        return self._selection.page_size

    @untraced
    def plan(self, batch: Batch) -> None:
        """Bring this attention's plans for `Batch.on_device` up to date with its tensors, in place.

        For any other batch, plan now what its first call otherwise would.
        """
        check_batch(batch)
        table = batch._metadata.page_table if isinstance(batch, DeviceBatch) else batch._page_table
        mode = Mode.NO_CACHE
        if table is not None and self._spec._has_pages:
            mode = Mode.READ if isinstance(batch, DeviceBatch) else Mode.WRITE
        recipe = self._recipe(mode)
        if isinstance(batch, DeviceBatch):
            self._planner.refresh(batch, recipe)
        elif recipe is not None and (self, mode) not in batch._plans:
            with contextlib.suppress(InputError):  # The batch may be meant for another kind of call.
                self._plan(batch, mode)

    def _recipe(self, mode: Mode) -> Recipe | None:
        """None where it takes a call's other arguments to tell."""
        raise NotImplementedError

    def _plan(self, batch: Batch, mode: Mode) -> Planned:
        recipe = self._recipe(mode)
        assert recipe is not None
        planned = batch._plans[self, mode] = self._planner.planned(batch, recipe)
        return planned

    def _sized(self, batch: Batch, q: object, keys: object = None) -> Batch:
        """The batch that a call works on. `keys` is given where its rows are not those of `q`."""
        if isinstance(batch, DeviceBatch):
            return self._planner.sized(batch, _rows_of(q), _rows_of(keys))
        check_batch(batch)
        return batch

    def _result(
        self,
        out: torch.Tensor | None,
        shape: tuple[int, ...],
        axes: str,
        inputs: tuple[torch.Tensor | None, ...],
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """Where the backends write. They may write a row before they have read all of the input."""
        dtype = dtype or self._dtype
        if out is not None:
            check_tensor("out", out, shape, axes, dtype, self._device)
            check_writable("out", out)
            if not any(x is not None and share_storage(out, x) for x in inputs):
                return out
        like = inputs[0]
        if like is not None and like.shape == shape and like.dtype is dtype and like.is_contiguous():
            return torch.empty_like(like)  # In half the time.
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _lse(self, q: torch.Tensor) -> torch.Tensor:
        return q.new_empty(q.shape[:2], dtype=torch.float32)

    def _per_head(
        self, what: str, values: torch.Tensor | None, feature: str, wanted: bool, heads: int
    ) -> torch.Tensor | None:
        if (values is not None) != wanted:
            raise InputError(
                f"the spec has {feature}={wanted}, so {what} must {'' if wanted else 'not '}be passed"
            )
        if values is None:
            return None
        check_tensor(what, values, (heads,), "heads", None, self._device)
        return values.detach().float().contiguous()

    def _check_stored(self, tensor: torch.Tensor, kv_dtype: str, what: str = "the cache") -> None:
        """That a cache's tensor is of this attention's type, and on its device."""
        plain = kv_dtype == "auto"
        if (
            kv_dtype != self._spec.kv_dtype
            or (plain and tensor.dtype is not self._dtype)
            or tensor.device != self._device
        ):
            ours = self._dtype if self._spec.kv_dtype == "auto" else self._spec.kv_dtype
            raise InputError(
                f"{what} is {tensor.dtype if plain else kv_dtype} on {tensor.device} "
                f"and this attention is {ours} on {self._device}"
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise InputError(f"{what} requires gradients, and attnmux is for inference only")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._selection._summary()}>"
