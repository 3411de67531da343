"""Imports a user's file under the name that Python would give it, so that child processes and pickles find it too."""

import hashlib
import importlib
import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

# By file and content: two projects' `env.py` may meet in one process, and a file may be edited between two runs.
_imported: dict[str, ModuleType] = {}


def import_file(path: Path) -> ModuleType:
    key = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:8]
    root = next(folder for folder in path.parents if folder == folder.parent or not (folder / "__init__.py").exists())
    parts = (path.parent if path.stem == "__init__" else path.with_suffix("")).relative_to(root).parts
    for folder in (root, path.parent):
        if str(folder) not in sys.path[1:]:
            sys.path.append(str(folder))
    if key not in _imported:
        importlib.invalidate_caches()
        _imported[key] = _under_its_own_name(path, root, parts) or _executed(path, f"{path.stem}_{key}")
    sys.modules[_imported[key].__name__] = _imported[key]
    return _imported[key]


def _under_its_own_name(path: Path, root: Path, parts: tuple[str, ...]) -> ModuleType | None:
    """None if that name belongs to another module, such as one of Python's own."""
    name, package = ".".join(parts), ".".join(parts[:-1])
    if any("." in part for part in parts) or not _claim(parts[0], root):
        return None
    is_new = name not in sys.modules
    if package:
        importlib.import_module(package)  # Its `__init__.py` may import this file.
    present = sys.modules.get(name)
    if present is None or present in _imported.values():
        return _executed(path, name)
    import psutil

    # The user's program has imported it, and may hold a version from before an edit.
    return present if is_new or path.stat().st_mtime < psutil.Process().create_time() else None


def _claim(top: str, root: Path) -> bool:
    """Has `import top` find what lies in `root`, unless that would hide a module that is not from a user's file."""
    ours = [Path(str(module.__file__)) for module in _imported.values()]
    loaded, found = sys.modules.get(top), PathFinder.find_spec(top)
    places = [Path(str(getattr(loaded, "__file__", "")))] if loaded else []
    places += [Path(found.origin).resolve()] if found and found.origin else []
    own = (root / f"{top}.py", root / top / "__init__.py")
    if top in sys.builtin_module_names or any(place.resolve() not in (*own, *ours) for place in places):
        return False
    if any(place not in own for place in places):
        sys.path.insert(1, str(root))
    return True


def _executed(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Not by the loader, whose cache would miss an edit that keeps the file's size and second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
