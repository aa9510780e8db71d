"""Reads a body into a route's fields. A field that is not declared is refused, and null is as good as none."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from nibble_models.sampling import MAX_ALTERNATIVES

from .errors import ApiError
from .policy import MAX_DEPTH, MAX_N, MAX_STOP_CHARACTERS, MAX_STOPS

Json = dict[str, Any]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Length = Annotated[int, Field(ge=1)]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            given = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON, or is nested too deeply: {error}") from None
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        _require_shallow(given)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error, given) from None


class Settings(Fields):
    """Those that `read_request` takes under the same names, and checks further."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(max_length=10)], float] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]], Field(max_length=MAX_STOPS)] = []
    stop_token_ids: list[Any] | None = None
    ignore_eos: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    def settings(self) -> Json:
        return {name: getattr(self, name) for name in Settings.model_fields}


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # Harmless: it asks for padding.


class Body(Settings):
    """What all routes take."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # Harmless.
    # Other servers' fields, which clients send with the values that ask for nothing.
    min_tokens: Literal[0] = 0
    skip_special_tokens: Literal[True] = True
    use_beam_search: Literal[False] = False


class ChoicesBody(Body):
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1


class ConversationBody(Body):
    chat_template_kwargs: Json | None = None
    parallel_tool_calls: bool | None = None
    top_logprobs: Alternatives | None = None
    # Harmless: they concern OpenAI's records, prices and caches.
    metadata: Json | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Json | None = None
    prompt_cache_retention: str | None = None


def _require_shallow(body: Json) -> None:
    for name, value in body.items():
        level = [value]
        for _ in range(MAX_DEPTH):
            level = [each for each in level if type(each) in (dict, list)]
            if not level:
                break
            level = [item for each in level for item in (each.values() if type(each) is dict else each)]
        else:
            raise ApiError(400, f"{name} is nested more than {MAX_DEPTH} levels deep", name)


def _refusal(error: ValidationError, given: Json) -> ApiError:
    """Of a union's members, the one that got furthest has the most telling error."""
    errors = error.errors(include_url=False, include_context=False, include_input=False)
    first = errors[0]["loc"][:1]
    found = max((each for each in errors if each["loc"][:1] == first), key=lambda each: len(each["loc"]))
    path, value = "", given
    for step in found["loc"]:  # It also has the names of a union's members.
        if isinstance(step, int) or (isinstance(value, dict) and step in value):
            path, value = path + (f"[{step}]" if isinstance(step, int) else f".{step}"), value[step]  # type: ignore[index]
    if found["type"] == "missing" and not path.endswith(f".{found['loc'][-1]}"):
        path += f".{found['loc'][-1]}"
    path = path.removeprefix(".")
    if found["type"] == "extra_forbidden":
        return ApiError(400, f"{path} is not supported", path, "unsupported_parameter")
    return ApiError(400, f"{path}: {found['msg']}", path, "invalid_value")
