"""The digest of the code that trains a stage: blind to comments, layout and the Python version."""

import ast
from collections.abc import Collection, Iterator
from functools import cache
from hashlib import sha256
from importlib import resources
from pathlib import Path

from harness.errors import HarnessError
from harness.spec.methods import METHODS, MethodRef

_PACKAGE = Path(__file__).parent.parent
_METHOD_PACKAGES = {
    "harness.baselines": Path(str(resources.files("harness.baselines"))),
    "harness.mctd": _PACKAGE / "mctd",
}
_SHARED = ("data/*.py", "train/*.py", "spec/protocol.py", "spec/schedule.py")


@cache
def code_digest(method: MethodRef) -> str:
    shared = {path for pattern in _SHARED for path in _PACKAGE.glob(pattern)}
    # Hidden files are an editor's or a file server's, not code.
    files = {path for path in shared if not path.name.startswith(".")} | method_files(method)
    return sha256("".join(sorted(map(_file_digest, files))).encode()).hexdigest()[:16]


def method_files(method: MethodRef) -> set[Path]:
    """The method's file and, through its imports, the other methods' files and the neighbours that it builds on."""
    beside = method.file.parent if method.file else None
    pending = [method.file] if method.file else list(_locate(METHODS[method.name].module, None))
    found: set[Path] = set()
    while pending:
        if (path := pending.pop()) not in found:
            found.add(path)
            pending += [file for module, folder in _imports(path) for file in _locate(module, folder or beside)]
    return found


def refuse_shared_neighbours(methods: Collection[MethodRef]) -> None:
    """Python imports a name once, so a method would train on the module that lies beside another."""
    folders = {method.file.parent: None for method in methods if method.file}
    for method in (method for method in methods if method.file and len(folders) > 1):
        assert method.file
        beside = method.file.parent
        for file in method_files(method) - {method.file}:
            twins = [folder / file.relative_to(beside) for folder in folders if file.is_relative_to(beside)]
            if twin := next((twin for twin in twins if twin != file and twin.exists()), None):
                raise HarnessError(f"{method.file} imports {file}, and {twin} has the same name. Run them apart.")


def source_digest(source: str | bytes) -> str:
    return sha256(_canonical(ast.parse(source)).encode()).hexdigest()


@cache
def _file_digest(path: Path) -> str:
    return source_digest(path.read_bytes())


def _imports(path: Path) -> Iterator[tuple[str, Path | None]]:
    """Each module that `path` may import, with the folder that a relative import starts from."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            folder = path.parents[node.level - 1] if node.level else None
            for name in ("__init__", *(alias.name for alias in node.names)):
                yield ".".join(filter(None, (node.module, name))), folder


def _locate(module: str, folder: Path | None) -> Iterator[Path]:
    parts = module.split(".")
    if parts[0] == "harness":
        folder, parts = _METHOD_PACKAGES.get(".".join(parts[:2])), parts[2:]
    for part in parts:
        if folder:
            yield from (file for file in (folder / f"{part}.py", folder / part / "__init__.py") if file.is_file())
            folder = folder / part


def _canonical(node: object) -> str:
    """Like `ast.dump`, less docstrings and the empty fields that each Python version adds."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return "f" + _canonical([part for part in node.values if getattr(part, "value", None) != ""])
    if isinstance(node, ast.AST):
        fields = ((name, _canonical(value)) for name, value in ast.iter_fields(node) if value is not None)
        return f"{type(node).__name__}({','.join(f'{name}={text}' for name, text in fields if text != '[]')})"
    if isinstance(node, list):
        code = [item for item in node if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))]
        return f"[{','.join(map(_canonical, code))}]"
    return ascii(node)
