"""How many bits each kind of matrix gets, where the checkpoint has it as floats."""

from dataclasses import dataclass, fields, replace
from typing import Literal

from .errors import ModelError
from .quantized import Form

Kind = Literal["mlps", "mixers"]  # Of a matrix that is not an expert's.
BITS = (4, 8)
BLOCK_SIZES = (16, 32, 64, 128)
_INT4, _INT8, _COARSE_INT4, _COARSE_INT8 = Form(4, 32), Form(8, 32), Form(4, 128), Form(8, 128)


@dataclass(frozen=True)
class Recipe:
    experts: Form  # The routed ones.
    mlps: Form  # Those that every token goes through, such as shared experts.
    mixers: Form  # The projections of attention and of recurrent layers.
    head: Form  # With the embedding, if that is the same matrix.
    embedding: Form | None  # None leaves it as floats.


def _uniform(form: Form) -> Recipe:
    return Recipe(form, form, form, form, None)


# Routed experts have nine tenths of a mixture's weights, and cause a third of what it loses at 4 bits.
RECIPES = {
    "small": Recipe(_COARSE_INT4, _COARSE_INT8, _COARSE_INT8, _COARSE_INT8, _INT4),
    "balanced": Recipe(_INT4, _INT8, _INT8, _INT8, _INT8),
    "precise": _uniform(_INT8),
}
# In a model without experts, the other matrices are the bulk.
_WITHOUT_EXPERTS = {"small": {"mlps": _INT4, "mixers": _INT4}, "balanced": {"mlps": _INT4}, "precise": {}}
DEFAULT_RECIPE = "balanced"


@dataclass(frozen=True)
class Choice:
    """What a user asked for. `bits` is for every matrix, in place of a recipe."""

    recipe: str | None = None
    bits: int | None = None
    block_size: int | None = None

    def __post_init__(self) -> None:
        if self.recipe not in (None, *RECIPES):
            raise ModelError(f"there is no recipe {self.recipe!r}, only {', '.join(RECIPES)}")
        if self.bits is not None and (type(self.bits) is not int or self.bits not in BITS):
            raise ModelError(f"cannot export to {self.bits!r} bits, only 4 or 8")
        if self.block_size is not None and (type(self.block_size) is not int or self.block_size not in BLOCK_SIZES):
            raise ModelError(f"cannot export in blocks of {self.block_size!r}, only {', '.join(map(str, BLOCK_SIZES))}")
        if self.recipe and self.bits:
            raise ModelError("give a recipe or bits, not both: a recipe chooses each matrix's bits")

    @property
    def is_default(self) -> bool:
        return self == DEFAULT_CHOICE

    @property
    def label(self) -> str:
        """Differs wherever the export may."""
        name = f"{self.bits}-bit" if self.bits else self.recipe or "default"
        return f"{name}-{self.block_size}" if self.block_size else name

    def resolve(self, has_experts: bool) -> Recipe:
        name = self.recipe or DEFAULT_RECIPE
        recipe = RECIPES[name] if has_experts else replace(RECIPES[name], **_WITHOUT_EXPERTS[name])
        if self.bits:
            recipe = _uniform(Form(self.bits, 32))
        if self.block_size is None:
            return recipe
        forms = {field.name: getattr(recipe, field.name) for field in fields(recipe)}
        return Recipe(**{kind: form and replace(form, block_size=self.block_size) for kind, form in forms.items()})


DEFAULT_CHOICE = Choice()
