"""TOML files that people edit: parsed, validated, and faulted by line."""

import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from fedwarden.common.errors import SetupError


def read[Model: BaseModel](path: Path, model: type[Model], mebibytes: int = 1) -> Model:
    """Parse and validate a file of at most `mebibytes`."""
    try:
        if path.stat().st_size > mebibytes << 20:
            raise SetupError(f"{path} is over the limit of {mebibytes} MiB; is it the right file?")
        text = path.read_text(encoding="utf-8-sig")
        tables = tomllib.loads(text)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise SetupError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    except RecursionError, ValueError:
        raise SetupError(f"{path} has a value that is nested too deeply or too long") from None
    required = {name for name, field in model.model_fields.items() if field.is_required()}
    unknown = tables.keys() - model.model_fields.keys()
    if len(required - tables.keys()) > 1 and (unknown or not tables):
        raise SetupError(f"{path} is not a {model.__name__.lower()}; is it the right file?")
    return validate(tables, model, str(path), text)


def validate[Model: BaseModel](
    tables: Mapping[str, Any], model: type[Model], source: str, text: str = ""
) -> Model:
    """Check `tables` against `model`, naming every fault and its line in `text`."""
    try:
        return model.model_validate(tables)
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            keys = [part for part in fault["loc"] if isinstance(part, str)]
            problem = fault["msg"].removeprefix("Value error, ")
            if fault["type"] == "extra_forbidden":
                problem = "no such setting" + _suggestion(keys, model)
            where = source + _line(text, fault["loc"])
            faults.append(": ".join(filter(None, [where, ".".join(keys), problem])))
        raise SetupError("\n".join(faults)) from None


def assign(tables: dict[str, Any], assignment: str) -> None:
    """Apply a `table.key=value` from the command line. Validation converts the value."""
    path, equals, value = assignment.partition("=")
    *parents, key = path.strip().split(".")
    for parent in parents:
        tables = tables.setdefault(parent, {}) if isinstance(tables, dict) else tables
    if not equals or not isinstance(tables, dict):
        raise SetupError(f"{assignment!r} is not a setting; write one like training.epochs=2")
    value = value.strip()
    listed = value.startswith("[") and value.endswith("]")
    tables[key] = split(value[1:-1]) if listed else value


def split(text: str) -> list[str]:
    """The items of a list that someone typed with commas. One in quotes may hold a comma."""
    items = re.findall(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*?))\s*(?:,|$)""", text)
    return list(filter(None, ("".join(item).strip() for item in items)))


def _suggestion(keys: list[str], model: type[BaseModel]) -> str:
    known = list(_keys(model))
    if homes := [f"{table}.{name}".lstrip(".") for table, name in known if name == keys[-1]]:
        return f"; did you mean {homes[0]!r}?"
    if close := difflib.get_close_matches(keys[-1], [name for _, name in known], 1):
        return f"; did you mean {close[0]!r}?"
    beside = [name for table, name in known if table in keys[:-1][-2:]]
    return f"; there are {', '.join(beside)}" if beside else ""


def _keys(annotation: Any, table: str = "") -> Iterator[tuple[str, str]]:
    for name, field in getattr(annotation, "model_fields", {}).items():
        yield table, name
        yield from _keys(field.annotation, name)
    for argument in get_args(annotation):
        yield from _keys(argument, table)


def _line(text: str, location: tuple[int | str, ...]) -> str:
    """Follow a key path down the text, as far as it can be found."""
    line, pattern, lines = 0, "", text.split("\n")
    for part in location:
        if isinstance(part, str):
            pattern = rf"\s*(\[+([\w.]+\.)?)?{re.escape(part)}\s*[=\]]"
        found = [n for n in range(line, len(lines)) if re.match(pattern, lines[n])]
        # An index into [[tables]] skips that many further headers.
        skip = 1 if isinstance(part, str) else part
        if 0 < skip <= len(found):
            line = found[skip - 1] + 1
    return f", line {line}" if line else ""
