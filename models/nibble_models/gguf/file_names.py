"""How GGUF files are named, in a folder as on the hub."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from ..errors import ModelError

_PART = re.compile(r"(.*)-\d{5}-of-(?!00000)(\d{5})(\.gguf)", re.IGNORECASE)
# Published beside a model: its vision encoder, its quantizer's statistics, and its layers for multi-token prediction.
_COMPANION = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^mtp-", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def part_names(name: str) -> list[str]:
    """Of all the files of the model that has this one."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each."""
    return sorted({part_names(x)[0] for x in names if is_gguf(x) and not _COMPANION.search(PurePath(x).name)})


def choose_model(place: str, models: list[str], tag: str | None = None) -> str:
    """The only one, or the only one whose name has a `tag` such as Q4_K_M."""
    found = models
    if tag:
        found = [x for x in models if re.search(rf"(^|[-._/]){re.escape(tag)}[-./]", x, re.IGNORECASE)]
        found = [x for x in found if f"ud-{tag}".lower() not in x.lower()] or found  # Q4_K_M before UD-Q4_K_M.
    if len(found) == 1:
        return found[0]
    if not models:
        raise ModelError(f"{place} has no GGUF model")
    amount = f"{len(found) or 'no'} GGUF models{f' for {tag}' if tag else ''}"
    raise ModelError(
        f"{place} has {amount}. Name one, as in {place}/{(found or models)[0]}: {', '.join(found or models)}"
    )
