"""A decoder's residual stream, while its graph is built."""

from .quantized import Floats
from .scope import Scope


class Stream:
    def __init__(self, embedded: str, scale: float) -> None:
        """The graph carries the stream times `scale`: see `headroom`."""
        self.scale = scale
        self.value = embedded
        self._update: str | None = None  # A block's output, which the next norm is to add.

    def normalized(self, scope: Scope, gain: Floats, epsilon: float) -> str:
        epsilon *= self.scale**2
        if self._update is None:
            return scope.rms_norm(self.value, gain, epsilon)
        x, self.value = scope.norm_of_sum(self.value, self._update, gain, epsilon, keeps_sum=True)
        self._update = None
        return x

    def add(self, scope: Scope, x: str, factor: float = 1.0) -> None:
        self._update = scope.scaled(x, factor * self.scale)

    def add_scaled(self, scope: Scope, x: str, factor_of_sum: float = 1.0) -> None:
        """For an `x` that has the stream's scale already."""
        self.value, self._update = scope.scaled(self.value, factor_of_sum), scope.scaled(x, factor_of_sum)
