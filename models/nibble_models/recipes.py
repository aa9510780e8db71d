"""How many bits each kind of matrix gets, where the checkpoint has it as floats."""

from dataclasses import dataclass, fields, replace
from typing import Literal

from .errors import ModelError
from .quantized import Form

Kind = Literal["bulk", "shared", "mixers"]  # Of a matrix in a layer.
BITS = (4, 8)
BLOCK_SIZES = (16, 32, 64, 128)


@dataclass(frozen=True)
class Recipe:
    bulk: Form  # Routed experts, or the MLPs of a model that has none.
    shared: Form  # The MLPs of a model that has experts too.
    mixers: Form  # The projections of attention and of recurrent layers.
    head: Form  # With the embedding, if that is the same matrix.
    embedding: Form | None  # None leaves it as floats.


def _uniform(form: Form) -> Recipe:
    return Recipe(form, form, form, form, None)


RECIPES = {
    "small": Recipe(Form(4, 128), Form(8, 128), Form(8, 128), Form(8, 128), Form(8, 128)),
    "balanced": Recipe(Form(4, 32), Form(8, 32), Form(8, 32), Form(8, 32), Form(8, 32)),
    "precise": _uniform(Form(8, 32)),
}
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

    def resolve(self) -> Recipe:
        recipe = _uniform(Form(self.bits, 32)) if self.bits else RECIPES[self.recipe or DEFAULT_RECIPE]
        if self.block_size is None:
            return recipe
        forms = {field.name: getattr(recipe, field.name) for field in fields(recipe)}
        return Recipe(**{kind: form and replace(form, block_size=self.block_size) for kind, form in forms.items()})


DEFAULT_CHOICE = Choice()
