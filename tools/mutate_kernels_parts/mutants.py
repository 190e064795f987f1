"""Finds every loop and branch in the source of the Triton kernels, and puts a switch on each.

The interpreter runs a kernel from its syntax tree. So the switches go into that tree, once, and choosing a
mutant changes no file.
"""

import ast
import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from triton.runtime.interpreter import InterpretedFunction

import attnmux.backends.triton as package

_TAKEN, _NOT_TAKEN = "is always taken", "is never taken"
_NO_TURN, _NOT_FIRST, _NOT_LAST = "never runs", "skips the first of its turns", "skips the last of its turns"
_ONE_TURN = "stops after one turn"
_SWITCHES = "_mutation_switches"  # The kernels find the switches under this global name.


class Mutant(NamedTuple):
    """One way of breaking one loop or branch.

    Attributes:
        context: The turns of the unrolled loops around it. The compiler makes other code for each of those,
            as it does for the dense kernel's masked and unmasked loops, so each is broken by itself.
    """

    function: str
    line: int
    code: str
    fault: str
    context: str

    def __str__(self) -> str:
        return f"{self.function}:{self.line}: `{self.code}` {self.fault}{self.context}"


class Switches:
    """What the kernels ask at each loop and branch. A mutant is known by its position in `mutants`.

    Attributes:
        active: The mutants that are switched on.
        reached: Those that have changed the path of a kernel, or would have if they were on. Any other
            leaves a run exactly as it is.
    """

    def __init__(self) -> None:
        self.mutants: list[Mutant] = []
        self.active: set[int] = set()
        self.reached: set[int] = set()
        self.numbers: dict[tuple[int, tuple[int, ...], str], int] = {}
        self.sites = itertools.count()

    def _strikes(self, site: int, turns: tuple[int, ...], fault: str) -> bool:
        self.reached.add(number := self.numbers[site, turns, fault])
        return number in self.active

    def branch(self, site: int, turns: tuple[int, ...], test: object) -> bool:
        is_taken = bool(test)
        return is_taken != self._strikes(site, turns, _NOT_TAKEN if is_taken else _TAKEN)

    def for_loop(self, site: int, turns: tuple[int, ...], values: Sequence[int]) -> Sequence[int]:
        if values and self._strikes(site, turns, _NO_TURN):
            return ()
        if len(values) < 2:
            return values
        first, last = (self._strikes(site, turns, fault) for fault in (_NOT_FIRST, _NOT_LAST))
        return values[first : len(values) - last]

    def while_loop(self, site: int, turns: tuple[int, ...], test: Callable[[], object]) -> Iterator[None]:
        for fault in (_NO_TURN, _ONE_TURN):
            if not test() or self._strikes(site, turns, fault):
                return
            yield
        while test():
            yield


class _Instrumenter(ast.NodeTransformer):
    """Routes the loops and branches of one function through the switches, and lists their mutants."""

    def __init__(self, switches: Switches, kernel: InterpretedFunction) -> None:
        self._switches, self._rewriter, self._stock = (
            switches,
            kernel.rewriter,
            kernel.rewriter.ast_transformer,
        )
        file = Path(inspect.getfile(kernel.fn)).relative_to(Path(package.__file__).parent)
        self._function = f"{file} {kernel.fn.__name__}"
        self._unrolled: dict[str, int] = {}

    def visit_Module(self, node: ast.Module) -> Any:
        return self._stock.visit(self.generic_visit(node))

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        test = self._switched("branch", node, f"if {ast.unparse(node.test)}", [_TAKEN, _NOT_TAKEN], node.test)
        self.generic_visit(node)
        node.test = test
        return node

    visit_IfExp = visit_If

    def visit_For(self, node: ast.For) -> ast.AST:
        code, outer = f"for {ast.unparse(node.target)} in {ast.unparse(node.iter)}", self._unrolled
        values = self._switched("for_loop", node, code, [_NO_TURN, _NOT_FIRST, _NOT_LAST], node.iter)
        match node:
            case ast.For(
                ast.Name(name), ast.Call(ast.Attribute(attr="static_range"), [ast.Constant(int(n))])
            ):
                self._unrolled = outer | {name: n}
        self.generic_visit(node)
        node.iter, self._unrolled = values, outer
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        test = ast.Lambda(ast.arguments([], [], None, [], [], None, []), node.test)
        turns = self._switched(
            "while_loop", node, f"while {ast.unparse(node.test)}", [_NO_TURN, _ONE_TURN], test
        )
        self.generic_visit(node)
        return ast.copy_location(ast.For(ast.Name("_turn", ast.Store()), turns, node.body, node.orelse), node)

    def _switched(self, method: str, node: Any, code: str, faults: list[str], value: ast.expr) -> ast.expr:
        """Lists a site's mutants, and gives the call that passes `value` through its switch."""
        switches, unrolled = self._switches, self._unrolled
        site, line = next(switches.sites), self._rewriter.def_file_lineno + node.lineno - 1
        for turns, fault in itertools.product(itertools.product(*map(range, unrolled.values())), faults):
            context = "".join(f", where {name} is {turn}" for name, turn in zip(unrolled, turns))
            switches.numbers[site, turns, fault] = len(switches.mutants)
            switches.mutants.append(Mutant(self._function, line, code, fault, context))
        call: Any = ast.parse(
            f"{_SWITCHES}.{method}({site}, ({''.join(f'{x}, ' for x in unrolled)}))", mode="eval"
        )
        call.body.args.append(value)
        return call.body


@contextlib.contextmanager
def instrumented(kernels: Iterable[InterpretedFunction]) -> Iterator[Switches]:
    switches = Switches()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(InterpretedFunction, "rewritten_fn", {}))
        for kernel in kernels:
            stack.enter_context(mock.patch.dict(kernel.fn.__globals__, {_SWITCHES: switches}))
            with mock.patch.object(kernel.rewriter, "ast_transformer", _Instrumenter(switches, kernel)):
                kernel.rewrite()
        yield switches
