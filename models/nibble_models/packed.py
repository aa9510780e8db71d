"""How a GPTQ, AWQ or AutoRound checkpoint packs its matrices, by its quantizer's settings."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from .config import Config
from .errors import ModelError
from .quantizer_settings import find_settings

PACKING_METHODS = ("gptq", "awq", "auto-round", "intel/auto-round")


class Layout(Enum):
    GPTQ_V1 = auto()  # Codes packed along the inputs; zero points stored less one.
    GPTQ_V2 = auto()  # The same, with the zero points as they are.
    AWQ = auto()  # Codes packed along the outputs.


_GPTQ_FORMATS = {"gptq": Layout.GPTQ_V1, "gptq_v2": Layout.GPTQ_V2, "gptq_p": Layout.GPTQ_V2}
_AUTO_ROUND_FORMATS = {
    "auto": Layout.GPTQ_V1,
    "auto_round:auto_gptq": Layout.GPTQ_V1,
    "auto_round:gptq": Layout.GPTQ_V1,
    "auto_round": Layout.GPTQ_V2,
    "auto_round:gptqmodel": Layout.GPTQ_V2,
    "auto_round:auto_awq": Layout.AWQ,
    "auto_round:awq": Layout.AWQ,
}
# Each makes the model compute something more than its matrices.
_ADDITIONS = {
    "rotation": "rotations",
    "rotation_config": "rotations",
    "hadamard_config": "rotations",
    "activation": "quantized activations",
    "adapter": "adapters",
}


@dataclass(frozen=True)
class Packing:
    layout: Layout
    group_size: int | None  # None for one group to a row.
    own_group_sizes: dict[str, int | None]  # Of modules that differ, by name or by pattern.
    symmetric: bool
    act_order: bool
    by_gptqmodel: bool
    planar_bits: tuple[int, ...]  # The widths whose codes are split into planes of 4, 2 and 1 bits.


def read_packing(config: Config) -> Packing:
    settings = find_settings(config) or config
    method = settings.choice("quant_method", PACKING_METHODS)
    overrides = _overrides(settings)
    for each in (settings, *overrides.values()):
        _require_weights_only(each)
    name, layout = _format(method, settings)
    by_gptqmodel = "gptqmodel" in str(settings.values.get("meta")).lower()
    settings = settings.with_defaults(group_size=128, sym=method != "awq")
    return Packing(
        layout,
        group_size=_group_size(settings),
        own_group_sizes={module: _group_size(each) for module, each in overrides.items() if each.has("group_size")},
        symmetric=settings.flag("sym") and all(each.values.get("sym", True) for each in overrides.values()),
        act_order=settings.flag("desc_act") and not settings.flag("static_groups"),
        by_gptqmodel=by_gptqmodel,
        planar_bits=(3, 5, 6, 7) if name == "gptq_p" else (5, 6, 7) if by_gptqmodel else (),
    )


def _overrides(settings: Config) -> dict[str, Config]:
    """AutoRound's and GPTQModel's settings for single modules."""
    tables = [settings.section(key) for key in ("extra_config", "dynamic") if settings.values.get(key)]
    return {
        module: replace(table, values=values)
        for table in tables
        for module, values in table.values.items()
        if isinstance(values, dict)
    }


def _require_weights_only(settings: Config) -> None:
    for key, kind in _ADDITIONS.items():
        if settings.values.get(key):
            raise ModelError(f"{settings.path}: {kind} ({key}) are not supported")
    if settings.has("act_bits") and settings.count("act_bits") < 16:
        raise ModelError(f"{settings.path}: quantized activations (act_bits) are not supported")
    if settings.values.get("bits") not in (16, 32):  # Such a module was left as floats.
        settings.require("data_type", "int")


def _format(method: str, settings: Config) -> tuple[str, Layout]:
    def first_of(keys: tuple[str, ...], default: str, formats: dict[str, Layout]) -> tuple[str, Layout]:
        key = next(filter(settings.has, keys), None)
        name = default if key is None else settings.choice(key, formats)
        return name, formats[name]

    if method == "awq":
        if settings.values.get("backend") == "llm-awq":
            raise ModelError(f"{settings.path}: backend llm-awq packs for its own kernels, and is not supported")
        return first_of(("version", "checkpoint_format", "format"), "gemm", {"gemm": Layout.AWQ})
    if method == "gptq":
        settings.require("is_marlin_format", False)
        return first_of(("checkpoint_format", "format"), "gptq", _GPTQ_FORMATS)
    # Early releases of AutoRound gave the format as the backend. Now that names a kernel.
    is_early = str(settings.values.get("backend")).startswith("auto_round")
    return first_of(("packing_format", "backend") if is_early else ("packing_format",), "auto", _AUTO_ROUND_FORMATS)


def _group_size(settings: Config) -> int | None:
    return None if settings.values.get("group_size") == -1 else settings.count("group_size")
