"""Sphinx configuration. Generates `api/index.rst` from the package's public names."""

import inspect
import tomllib
from importlib import import_module
from pathlib import Path
from types import ModuleType

from docutils.nodes import Element
from docutils.utils import get_source_line
from sphinx.application import Sphinx

import gpuforest

DOCS_DIRECTORY = Path(__file__).parent

project = "gpuforest"
release = gpuforest.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
html_theme = "furo"
default_role = "literal"
myst_heading_anchors = 3
# The numpydoc sections already give the types, in the terms that users pass.
autodoc_typehints = "none"
autodoc_default_options = {"members": True, "inherited-members": "BaseException"}
templates_path = ["_templates"]
exclude_patterns = ["_templates"]
numpydoc_show_class_members = False


def import_public_submodules() -> list[ModuleType]:
    """Import the modules in the public layer of the import-linter contract."""
    pyproject = tomllib.loads((DOCS_DIRECTORY.parent / "pyproject.toml").read_text("utf-8"))
    contracts = pyproject["tool"]["importlinter"]["contracts"]
    layers = next(contract["layers"] for contract in contracts if "layers" in contract)
    public_layer = next(layer for layer in layers if "plot" in layer)
    return [import_module(f"gpuforest.{name.strip()}") for name in public_layer.split("|")]


def list_public_names(module: ModuleType) -> list[str]:
    """Return `module.__all__`, or else the public functions and classes that `module` defines."""
    if hasattr(module, "__all__"):
        return module.__all__
    return [
        name
        for name, value in inspect.getmembers(module, callable)
        if not name.startswith("_") and value.__module__ == module.__name__
    ]


def write_api_index() -> None:
    """Write one autosummary table per public module."""
    lines = ["API reference", "=============", ""]
    for module in [gpuforest, *import_public_submodules()]:
        name = module.__name__
        lines += [name, "-" * len(name), "", f".. currentmodule:: {name}", ""]
        lines += [".. autosummary::", "   :toctree:", "   :signatures: none", ""]
        lines += [*(f"   {member}" for member in list_public_names(module)), ""]
    (DOCS_DIRECTORY / "api").mkdir(exist_ok=True)
    (DOCS_DIRECTORY / "api" / "index.rst").write_text("\n".join(lines), "utf-8")


def unlink_sklearn_reference(
    app: Sphinx, environment: object, reference: Element, content: Element
) -> Element | None:
    """Render references in docstrings inherited from scikit-learn as text.

    Their targets are in scikit-learn's manual, and intersphinx would need network access.
    """
    source, _ = get_source_line(reference)
    return content if "docstring of sklearn." in (source or "") else None


def skip_property(app: Sphinx, what: str, name: str, member: object, *_: object) -> bool | None:
    """Skip properties, since the Attributes section of each class lists the public ones."""
    return True if isinstance(member, property) else None


def setup(app: Sphinx) -> None:
    write_api_index()
    app.connect("autodoc-skip-member", skip_property)
    app.connect("missing-reference", unlink_sklearn_reference)
