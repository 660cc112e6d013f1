"""Validation of names that users type, with a suggestion for a misspelt one."""

from collections.abc import Collection
from difflib import get_close_matches

from pydantic import BaseModel, ConfigDict, model_validator


def find_closest_name(name: object, known: Collection[str], cutoff: float = 0.0) -> str | None:
    return next(iter(get_close_matches(str(name)[:100].lower(), known, 1, cutoff)), None)


def format_unknown_name(kind: str, name: object, known: Collection[str]) -> str:
    return f"there is no {kind} {name!r}; the nearest is {find_closest_name(name, known)!r}"


class StrictModel(BaseModel):
    """A pydantic model that rejects unknown fields, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_field_names(cls, values: object) -> object:
        for name in values if isinstance(values, dict) else ():
            if name not in cls.model_fields:
                raise ValueError(format_unknown_name("setting", name, cls.model_fields))
        return values
