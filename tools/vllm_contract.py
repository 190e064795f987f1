"""`make vllm-check`: binds the plugin against the source of each vLLM release that it accepts.

    python tools/vllm_contract.py FOLDER [RELEASE ...]

The sources go into FOLDER, and are only parsed. It checks the names that the plugin imports, the attributes
that each side reads of the other, and the calls in both directions. It cannot see a change of meaning, so
before accepting a release, also read what has changed in `LAYERS` and in the classes of `ROLES`.
"""

import ast
import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path

from vendor_sources import definition, download, signature_of

import attnmux.vllm

PLUGIN = [ast.parse(file.read_bytes()) for file in Path(attnmux.vllm.__file__).parent.glob("*.py")]
OURS = {x.name: x for tree in PLUGIN for x in tree.body if isinstance(x, ast.ClassDef)}
IMPORTED = {
    alias.name: f"{x.module}.{alias.name}"
    for tree in PLUGIN
    for x in ast.walk(tree)
    if isinstance(x, ast.ImportFrom) and x.module.startswith("vllm.")
    for alias in x.names
}
_BACKENDS, _LAYERS = "vllm.v1.attention.backends", "vllm.model_executor.layers.attention"
# Each of our classes takes the place of this one, and so must take whatever its methods take.
ROLES = {
    "DenseBackend": f"{_BACKENDS}.cpu_attn.CPUAttentionBackend",
    "DenseImpl": f"{_BACKENDS}.cpu_attn.CPUAttentionBackendImpl",
    "LatentBackend": f"{_BACKENDS}.mla.cpu_mla.CPUMLABackend",
    "LatentImpl": f"{_BACKENDS}.mla.cpu_mla.CPUMLAImpl",
    "MetadataBuilder": f"{_BACKENDS}.cpu_attn.CPUAttentionMetadataBuilder",
}
# These modules use our classes, which they know by these names.
LAYERS = {
    f"{_LAYERS}.attention": {"impl": "DenseImpl", "attn_backend": "DenseBackend"},
    f"{_LAYERS}.mla_attention": {
        "impl": "LatentImpl",
        "attn_backend": "LatentBackend",
        "attn_metadata": "Metadata",
    },
}
# The plugin knows vLLM's objects by these names.
THEIRS = {
    "step": "vllm.v1.attention.backend.CommonAttentionMetadata",
    "layer": f"{_LAYERS}.attention.Attention",
    "config": "vllm.config.VllmConfig",
    "parallel": "vllm.config.ParallelConfig",
    "transfer": "vllm.config.KVTransferConfig",
    "model_config": "vllm.config.ModelConfig",
    "lora": "vllm.config.LoRAConfig",
}
# The MLA layer reads these only on paths that the plugin never takes, and so our classes lack them.
UNREACHED = {
    *("decode", "query_start_loc", "seq_lens"),  # We report no decodes.
    *("prefill", "prefill_max_seq_len", "topk_tokens"),  # These are for a quantised output, or sparse.
    *("masked_mha_available", "masked_mha_workspace_fits"),  # These are for sparse attention.
    *("_w_scale", "_w_uk_packed", "_w_uv_packed", "register_decode_warmup"),  # Other backends have these.
}


def members_of(cls: ast.ClassDef) -> dict[str, ast.AST]:
    """A class's methods, fields, and the attributes that its methods set."""
    stores = (x for x in ast.walk(cls) if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store))
    found: dict[str, ast.AST] = {x.attr: x for x in stores}
    for node in cls.body:
        if isinstance(node, ast.FunctionDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            found |= {ast.unparse(x): node for x in getattr(node, "targets", None) or [node.target]}
    return found


def last_name(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def binding_fault(function: ast.FunctionDef, positional: int, keywords: list[str]) -> str | None:
    signature = signature_of(function)
    named = [x for x in signature.parameters.values() if x.name not in ("self", "cls")]
    if function.args.vararg:
        positional = min(positional, sum(x.kind is not x.KEYWORD_ONLY for x in named))
    if function.args.kwarg:
        keywords = [x for x in keywords if x in signature.parameters]
    try:
        inspect.Signature(named).bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


def call_fault(function: ast.AST, call: ast.Call) -> str | None:
    if not isinstance(function, ast.FunctionDef):
        return None
    return binding_fault(function, len(call.args), [x.arg for x in call.keywords if x.arg])


def parameters_of(function: ast.FunctionDef) -> list[str]:
    return [x.arg for x in function.args.args if x.arg not in ("self", "cls")]


class Release:
    """The source of one release."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.find = functools.cache(lambda name: definition([root], name.split(".")))

    def module(self, name: str) -> ast.Module:
        return ast.parse(self.root.joinpath(*name.split(".")).with_suffix(".py").read_bytes())

    def members(self, name: str) -> dict[str, ast.AST]:
        """The members of one of our classes, or of a dotted one of vLLM's, with those that it inherits."""
        cls, found = OURS.get(name) or self.find(name), {}
        for base in reversed(cls.bases) if cls else ():
            base = last_name(base.value if isinstance(base, ast.Subscript) else base)
            found |= self.members(
                IMPORTED.get(base, base) if name in OURS else f"{name.rpartition('.')[0]}.{base}"
            )
        return found | members_of(cls) if cls else {}

    def faults_in_our_uses(self) -> Iterator[str]:
        yield from (f"there is no {x}" for x in IMPORTED.values() if not self.defines(x))
        enum = self.members(IMPORTED["AttentionBackendEnum"])
        yield from (f"there is no backend {x}" for x in attnmux.vllm._BACKENDS if x not in enum)
        for node in (x for tree in PLUGIN for x in ast.walk(tree)):
            if isinstance(node, ast.Attribute) and (owner := THEIRS.get(last_name(node.value))):
                # A layer's scales are set by a function beside its class.
                scope = self.module(owner.rpartition(".")[0]) if node.attr.endswith("_scale_float") else None
                if node.attr not in (members_of(scope) if scope else self.members(owner)):
                    yield f"{owner} has no {node.attr}"
            name = isinstance(node, ast.Call) and IMPORTED.get(ast.unparse(node.func))
            if name and (fault := call_fault(self.find(name), node)):
                yield f"our call of {name}: {fault}"

    def defines(self, name: str) -> bool:
        module, _, last = name.rpartition(".")
        with contextlib.suppress(OSError):
            return bool(self.find(name) or last in members_of(self.module(module)))
        return f'"{last}"' in self.root.joinpath(*module.split("."), "__init__.py").read_text()  # It is lazy.

    def faults_in_our_classes(self) -> Iterator[str]:
        for ours, role in ROLES.items():
            members, stock = self.members(ours), self.members(role)
            for name, method in members.items():
                if not isinstance(method, ast.FunctionDef):
                    continue
                if "abstractmethod" in map(ast.unparse, method.decorator_list):
                    yield f"{ours} lacks the abstract {name}"
                is_ours = any(method in x.body for x in OURS.values())
                if is_ours and isinstance(theirs := stock.get(name), ast.FunctionDef):
                    given, taken = parameters_of(theirs), parameters_of(method)
                    # A layer's own call of a constructor says how it passes each argument.
                    is_checked = name == "__init__" and ours.endswith("Impl")
                    if not (is_checked or method.args.vararg or taken[: len(given)] == given):
                        yield f"{ours}.{name} takes {taken}, where vLLM's takes {given}"

    def faults_in_their_uses(self) -> Iterator[str]:
        for module, known in LAYERS.items():
            members = {name: self.members(ours) for name, ours in known.items()}
            tree = self.module(module)
            layers = [
                x
                for x in tree.body
                if getattr(x, "name", "").startswith(("unified", "Attention", "MLAAttention"))
            ]
            constructed = False
            for node in (x for layer in layers for x in ast.walk(layer)):
                called = node.func if isinstance(node, ast.Call) else None
                if called and last_name(called) == "impl_cls":
                    constructed = True
                    if fault := call_fault(members["impl"]["__init__"], node):
                        yield f"{module}, line {node.lineno}: {known['impl']}: {fault}"
                used = called or node
                if not isinstance(used, ast.Attribute) or (owner := last_name(used.value)) not in known:
                    continue
                where, member = f"{module}, line {node.lineno}: {known[owner]}", members[owner].get(used.attr)
                if member is None and not used.attr.startswith("__") and used.attr not in UNREACHED:
                    yield f"{where} has no {used.attr}"
                elif called and (fault := call_fault(member, node)):
                    yield f"{where}.{used.attr}: {fault}"
            if not constructed:
                yield f"{module} constructs no {known['impl']}"


def main(path: str, *versions: str) -> None:
    folder, faults = Path(path).resolve(), []
    folder.mkdir(parents=True, exist_ok=True)
    for version in versions or [f"{x}.0" for x in attnmux.vllm._RELEASES]:
        release = Release(download(f"vllm=={version}", folder, {}))
        checks = release.faults_in_our_uses(), release.faults_in_our_classes(), release.faults_in_their_uses()
        found = list(dict.fromkeys(fault for check in checks for fault in check))
        print(f"vLLM {version}: {len(found)} faults")
        faults += [f"{version}: {fault}" for fault in found]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main(*sys.argv[1:])
