"""Builds the catalog of what each model accepts and costs, from `catalog.csv` and the config."""

import csv
import re
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from shunt_trio.config.schema import CatalogEntry

BUDGETED_AS = "claude-opus-5-6"  # what a paid model without a price counts as, toward a budget
_DATE_SUFFIX = re.compile(r"[-@](?:\d{8}|\d{4}-\d\d-\d\d)\Z")


def undated(model: str) -> str:
    """Return a model's id without a trailing date, such as `-20250929`."""
    return _DATE_SUFFIX.sub("", model)


@cache
def _packaged() -> dict[str, CatalogEntry]:
    """Return the entries of the `catalog.csv` that ships with the package, by model id."""
    with Path(__file__).with_name("catalog.csv").open(encoding="utf-8") as file:
        return {
            row.pop("id"): msgspec.convert(
                # No price is an unknown price, but no effort level means that none is taken.
                {key: value for key, value in row.items() if value or key == "effort"},
                CatalogEntry,
                strict=False,
            )
            for row in csv.DictReader(file)
        }


def successor(model: str) -> str | None:
    """Return the newest Claude model of the same family, if it is newer and costs no more."""
    packaged, model = _packaged(), undated(model)
    if model not in packaged:
        return None
    family, version = _family_and_version(model)
    newer = [
        other
        for other, entry in packaged.items()
        if _family_and_version(other)[0] == family
        and _family_and_version(other)[1] > version
        and _costs_no_more(entry, packaged[model])
    ]
    return max(newer, key=_family_and_version, default=None)


def _family_and_version(model: str) -> tuple[list[str], list[int]]:
    """Split an id such as claude-opus-5-6 or claude-3-5-haiku into its words and its numbers."""
    parts = model.removesuffix("-0").split("-")
    return [p for p in parts if not p.isdecimal()], [int(p) for p in parts if p.isdecimal()]


def _costs_no_more(new: CatalogEntry, old: CatalogEntry) -> bool:
    """Return whether `new` is at most as dear as `old` for input, output and cache tokens alike."""
    prices = ("input_price", "output_price", "cache_read_price", "cache_write_price")
    return all(getattr(new, name) <= getattr(old, name) for name in prices)


def build_catalog(
    entries: dict[str, CatalogEntry], written: dict[str, dict[str, Any]]
) -> dict[str, CatalogEntry]:
    """Return the packaged catalog with the config's `entries` laid over it.

    `written` is the same entries as raw TOML. Only the keys that appear there override anything.
    """
    catalog = dict(_packaged())
    for model in sorted(entries, key=len):  # an undated id before its dated forms
        base = catalog.get(undated(model), CatalogEntry())
        changes = {key: getattr(entries[model], key) for key in written[model]}
        catalog[model] = msgspec.structs.replace(base, **changes)
    return catalog
