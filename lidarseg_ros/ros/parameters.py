"""A node's parameters, made from the declarations in `settings.py`."""

import sys
from collections.abc import Iterable
from typing import TypeVar, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor
from rclpy.node import Node
from rclpy.parameter import Parameter

from lidarseg_ros.errors import wrap_errors
from lidarseg_ros.settings import get_choices
from lidarseg_ros.validation import find_closest_name

Settings = TypeVar("Settings", bound=BaseModel)
_YAML_NULLS = ("null", "Null", "NULL", "~")


def declare_settings(node: Node, settings_type: type[Settings]) -> Settings:
    overrides = {name: value.value for name, value in node._parameter_overrides.items()}
    for name in sorted(overrides.keys() - settings_type.model_fields.keys()):
        # A file for `/**` may hold other nodes' parameters, so only a similar name raises.
        if node.has_parameter(name) or not find_closest_name(
            name, [*settings_type.model_fields], 0.75
        ):
            if not node.has_parameter(name):
                node.get_logger().warning(f"There is no parameter {name!r}; it is ignored")
            del overrides[name]
    settings = _validate_settings(settings_type, overrides)
    for name, field in settings_type.model_fields.items():
        # `ros2 param dump` writes None as null, for which a parameter file has no type.
        default = "" if field.is_required() or field.default is None else field.default
        node.declare_parameter(name, default, _build_descriptor(field))
    return settings


def update_settings(settings: Settings, parameters: Iterable[Parameter]) -> Settings:
    settings_type = type(settings)
    changes = {p.name: p.value for p in parameters if p.name in settings_type.model_fields}
    return _validate_settings(settings_type, dict(settings) | changes)


def _validate_settings(settings_type: type[Settings], values: dict[str, object]) -> Settings:
    """ROS has no unset value: "" represents it, as does YAML's null, which rcl reads as text."""
    optional = {name for name, field in settings_type.model_fields.items() if field.default is None}
    set_values = {
        name: value
        for name, value in values.items()
        if value not in (None, "", []) and not (name in optional and value in _YAML_NULLS)
    }
    with wrap_errors("parameters"):
        return settings_type.model_validate(set_values)


def _build_descriptor(field: FieldInfo) -> ParameterDescriptor:
    # Dynamic typing, because YAML reads `1` as an integer where 1.0 is meant.
    descriptor = ParameterDescriptor(description=field.description, dynamic_typing=True)
    if choices := get_choices(field):
        descriptor.additional_constraints = f"One of: {', '.join(choices)}"
    limits = {k: getattr(m, k) for m in field.metadata for k in ("ge", "gt", "le") if hasattr(m, k)}
    if limits:
        low, high = limits.get("ge", limits.get("gt")), limits.get("le", sys.maxsize)
        if int in (field.annotation, *get_args(field.annotation)):
            descriptor.integer_range = [IntegerRange(from_value=low, to_value=high, step=1)]
        else:
            limit = FloatingPointRange(from_value=float(low or 0), to_value=float(high))
            descriptor.floating_point_range = [limit]
    return descriptor
