"""Fingerprints of the code that a step runs, computed from the source without importing it."""

import ast
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from rcnn.files import digest_bytes, digest_value
from rcnn.stages.common import settings
from rcnn.stages.common.component import Component
from rcnn.stages.common.errors import RcnnError
from rcnn.store.plugin_fingerprints import PluginFingerprint, fingerprint_function
from rcnn.store.stat_cache import StatCache

# These affect no result. Settings enter a key by value, and `_digest_default` covers direct use of defaults.
_IGNORED_MODULES = (
    "rcnn.engine.",
    "rcnn.config.",
    "rcnn.stages.common.errors.",
    "rcnn.stages.common.component.",
    "rcnn.stages.common.components.",
)
# These methods of a step affect no artifact.
_IGNORED_METHODS = {"validate", "estimate_cost", "format_summary", "export_model_parts"}
# The distributions that compute results, by import name.
_LIBRARIES = {
    "cv2": "opencv-contrib-python-headless",
    "PIL": "pillow",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    **{name: name for name in ("numba", "numpy", "pycocotools", "scipy", "timm", "torch", "torchvision")},
}
_UNVERSIONED_PACKAGES = {"rcnn", *sys.stdlib_module_names}
# By a plugin's digest after a run, its fingerprint before that run.
_fingerprints_before_run: dict[str, PluginFingerprint] = {}


class CodeFingerprints:
    """Hashes syntax trees, so comments, docstrings and formatting do not change a fingerprint."""

    def __init__(self, stat_cache: StatCache) -> None:
        self._stat_cache = stat_cache
        self._namespace = f"code {sys.version} {stat_cache.get_digest(__file__)}"
        self._modules: dict[str, tuple[str, list[str]]] = {}
        self._plugins: dict[Callable[..., Any], PluginFingerprint] = {}

    def compute(self, module_names: Iterable[str], components: Iterable[Component] = ()) -> dict[str, str]:
        """Return the digests of the source files and plugins that these use, and the libraries' versions."""
        digests: dict[str, str] = {}
        pending = list(module_names)
        for component in components:
            if isinstance(component.target, str):
                pending.append(component.target.partition(":")[0])
            elif component.target:
                digests[component.display_name], library_names = self._fingerprint_plugin(component.target)
                pending += library_names
                for package in {name.partition(".")[0] for name in library_names} - _UNVERSIONED_PACKAGES:
                    digests[_LIBRARIES.get(package, package)] = _get_minor_version(package)
        visited = {"rcnn", settings.__name__}
        while pending:
            name = pending.pop()
            if name in visited or f"{name}.".startswith(_IGNORED_MODULES):
                continue
            visited.add(name)
            parent, _, attribute = name.rpartition(".")
            if library := _LIBRARIES.get(name.partition(".")[0]):
                digests[library] = _get_minor_version(name.partition(".")[0])
            elif parent == settings.__name__:
                digests[f"stages/common/settings.py:{attribute}"] = _digest_default(attribute)
            elif source := _find_source(name):
                path, display_name = source
                if name not in self._modules:
                    self._modules[name] = self._stat_cache.get_or_compute(
                        self._namespace, path, _parse_module
                    )
                digests[display_name], imported_names = self._modules[name]
                package = name if path.name == "__init__.py" else parent
                pending += [importlib.util.resolve_name(imported, package) for imported in imported_names]
        return digests

    @contextmanager
    def ignore_plugin_side_effects(self) -> Iterator[None]:
        """Do not count as an edit what the plugins do to their own variables, such as filling a cache."""
        try:
            yield
        finally:
            for function, fingerprint in self._plugins.items():
                _fingerprints_before_run[fingerprint_function(function).digest] = fingerprint

    def _fingerprint_plugin(self, function: Callable[..., Any]) -> PluginFingerprint:
        if function not in self._plugins:
            fingerprint = fingerprint_function(function)
            self._plugins[function] = _fingerprints_before_run.get(fingerprint.digest, fingerprint)
        return self._plugins[function]

    def refresh(self) -> None:
        """Forget the modules that are not imported yet, because an edit during a run takes effect in them."""
        self._modules = {name: entry for name, entry in self._modules.items() if name in sys.modules}


@cache
def get_package_directory(package: str) -> Path:
    """Return the directory of `rcnn` or `rcnn.stages`, which are siblings in a checkout."""
    return Path(str(sys.modules[package].__file__)).parent


@cache
def _get_minor_version(import_name: str) -> str:
    from importlib import metadata

    try:
        return ".".join(metadata.version(_LIBRARIES.get(import_name, import_name)).split(".")[:2])
    except metadata.PackageNotFoundError:  # OpenCV has several distributions, and conda's have no metadata.
        return "unknown"


def _digest_default(name: str) -> str:
    """Return the digest of a constant of the settings module, or of the defaults of a dataclass there."""
    value = getattr(settings, name, None)
    if isinstance(value, type):
        return digest_value(asdict(value()))
    return digest_value(None if callable(value) else value)


def _parse_module(path: Path) -> tuple[str, list[str]]:
    """Return the digest of a file's executable code, and the dotted names that this code imports."""
    try:
        return _parse_source(path.read_bytes())
    except SyntaxError as error:
        raise RcnnError(f"{path}, line {error.lineno}: {error.msg}.") from None


@cache  # Each dataset has its own stat cache, and one process may open many.
def _parse_source(source: bytes) -> tuple[str, list[str]]:
    tree = _ExecutableCodeFilter().visit(ast.parse(source))
    return digest_bytes(ast.dump(tree).encode()), sorted(set(_find_imported_names(tree)))


class _ExecutableCodeFilter(ast.NodeTransformer):
    """Removes docstrings, `if TYPE_CHECKING:` blocks and `_IGNORED_METHODS`."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_If(self, node: ast.If) -> ast.AST | None:
        is_type_checking = ast.unparse(node.test) == "TYPE_CHECKING" and not node.orelse
        return None if is_type_checking else self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        if node.name.endswith("Step"):
            node.body = [item for item in node.body if getattr(item, "name", None) not in _IGNORED_METHODS]
        return self.generic_visit(node)


def _find_imported_names(tree: ast.AST) -> Iterator[str]:
    nodes = list(ast.walk(tree))
    annotations = (getattr(node, field, None) for node in nodes for field in ("annotation", "returns"))
    annotation_nodes = {node for annotation in annotations if annotation for node in ast.walk(annotation)}
    used_names = {node.id for node in nodes if isinstance(node, ast.Name) and node not in annotation_nodes}
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield module
            for alias in node.names:
                # A settings class that occurs only in annotations contributes no default.
                if module != settings.__name__ or (alias.asname or alias.name) in used_names:
                    yield f"{module}.{alias.name}" if node.module else module + alias.name


@cache
def _find_source(name: str) -> tuple[Path, str] | None:
    """Return a module's file and its path in the checkout, or None if `name` is no module of rcnn."""
    for package, directory_name in ("rcnn.stages", "stages"), ("rcnn", "pipeline"):
        if f"{name}.".startswith(f"{package}."):
            stem = name[len(package) + 1 :].replace(".", "/")
            for relative_path in f"{stem}.py", f"{stem}/__init__.py".lstrip("/"):
                # Most names are attributes, not modules, and a `Path` for each would be slow.
                if os.path.isfile(path := os.path.join(get_package_directory(package), relative_path)):
                    return Path(path), f"{directory_name}/{relative_path}"
    return None
