"""What each backend model takes and costs: the packaged facts, under the config's own."""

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
    return _DATE_SUFFIX.sub("", model)


@cache
def _packaged() -> dict[str, CatalogEntry]:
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


def build_catalog(
    entries: dict[str, CatalogEntry], written: dict[str, dict[str, Any]]
) -> dict[str, CatalogEntry]:
    """Only the keys that were `written` in the file override."""
    catalog = dict(_packaged())
    for model in sorted(entries, key=len):  # an undated id before its dated forms
        base = catalog.get(undated(model), CatalogEntry())
        changes = {key: getattr(entries[model], key) for key in written[model]}
        catalog[model] = msgspec.structs.replace(base, **changes)
    return catalog
