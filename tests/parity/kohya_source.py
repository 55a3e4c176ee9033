"""Runs parts of a checkout of kohya's sd-scripts without installing what it depends on."""

import argparse
import ast
import importlib
import sys
import warnings
from pathlib import Path
from types import ModuleType, SimpleNamespace


def checkout_argument(description: str) -> Path:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("kohya", type=Path, help="a checkout of kohya-ss/sd-scripts")
    return parser.parse_args().kohya


def lift(path: Path, names: list[str], **scope: object) -> SimpleNamespace:
    """Defines the named functions and classes of a file, with `scope` in place of its imports."""
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        tree = ast.parse(path.read_text("utf-8"))
    # Annotations stay unevaluated, so their types need no imports.
    body = ast.parse("from __future__ import annotations").body
    body += [node for node in tree.body if getattr(node, "name", None) in names]
    exec(compile(ast.Module(body, []), path, "exec"), scope)
    return SimpleNamespace(**{name: scope[name] for name in names})


def import_module(checkout: Path, name: str) -> ModuleType:
    if str(checkout) not in sys.path:
        sys.path.append(str(checkout))
        # The real module needs OpenCV and torchvision, and is imported only to set up logging.
        sys.modules["library.utils"] = SimpleNamespace(setup_logging=lambda: None)
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        return importlib.import_module(name)


def default_options(checkout: Path) -> dict[str, object]:
    """The defaults of the optimizer, schedule and loss options."""
    parser = argparse.ArgumentParser()
    names = ["add_sd_models_arguments", "add_optimizer_arguments", "add_training_arguments"]
    source = lift(checkout / "library/train_util.py", names, argparse=argparse)
    source.add_sd_models_arguments(parser)
    source.add_optimizer_arguments(parser)
    source.add_training_arguments(parser, support_dreambooth=True)
    import_module(checkout, "library.custom_train_functions").add_custom_train_arguments(parser)
    return vars(parser.parse_args([]))
