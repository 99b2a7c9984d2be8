"""Keeps the component names in /api/openapi.json independent of Python class names."""

from typing import Any

# From Python class name to published component name. Other classes are published under their own names.
COMPONENT_NAMES = {
    "ClientSamplingConfig": "Selection",
    "HealthIssue": "Concern",
    "Hyperparameters": "Tuning",
    "IncidentDetail": "IncidentInFull",
    "JobConfig": "Job",
    "JobDetail": "JobInFull",
    "JobPrivacyConfig": "Privacy",
    "ValidationCounts": "GateResult",
}
_REFERENCE_PREFIX = "#/components/schemas/"


def build_public_schema(generated_schema: dict[str, Any]) -> dict[str, Any]:
    """Apply `COMPONENT_NAMES`, and inline enums, so that an enum is published like a `Literal` of its values."""
    components = generated_schema["components"]["schemas"]
    enums = {name: component for name, component in components.items() if "enum" in component}

    def rewrite_references(node: Any, property_name: str | None = None) -> Any:
        if isinstance(node, list):
            return [rewrite_references(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" not in node:
            return {key: rewrite_member(key, value) for key, value in node.items()}
        name = node["$ref"].removeprefix(_REFERENCE_PREFIX)
        if name not in enums:
            return node | {"$ref": _REFERENCE_PREFIX + COMPONENT_NAMES.get(name, name)}
        title = {"title": property_name.replace("_", " ").title()} if property_name else {}
        siblings = {key: value for key, value in node.items() if key != "$ref"}
        return {"type": enums[name]["type"], "enum": enums[name]["enum"]} | title | siblings

    def rewrite_member(key: str, value: Any) -> Any:
        if key == "properties":
            return {name: rewrite_references(schema, name) for name, schema in value.items()}
        if key == "propertyNames":  # always strings, so pydantic omits the type of a `Literal` here
            return {keyword: schema for keyword, schema in rewrite_references(value).items() if keyword != "type"}
        return rewrite_references(value)

    public_schema = rewrite_references(generated_schema)
    public_components = {
        COMPONENT_NAMES.get(name, name): component | {"title": COMPONENT_NAMES.get(name, component["title"])}
        for name, component in public_schema["components"]["schemas"].items()
        if name not in enums
    }
    public_schema["components"]["schemas"] = dict(sorted(public_components.items()))
    return public_schema
