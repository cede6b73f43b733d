"""The JSON Schemas of settings.json and agent.json. `python -m veil.settings.schemas FOLDER` writes them."""

import json
import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from veil.core.messages import JsonObject
from veil.settings.definitions import Definition
from veil.settings.models import Settings
from veil.settings.provider_types import PROVIDER_MODELS


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def generate() -> dict[str, str]:
    """The text of each schema, by file name."""
    settings = _schema("Veil settings", Settings, *PROVIDER_MODELS.values())
    # An entry with no type adjusts one from an earlier layer, and any other type is a plugin's.
    provider = settings["$defs"]["Provider"]
    del provider["required"], provider["additionalProperties"]
    provider["properties"]["type"]["examples"] = list(PROVIDER_MODELS)
    provider["allOf"] = [
        {
            "if": {"properties": {"type": {"const": name}}, "required": ["type"]},
            "then": {"$ref": f"#/$defs/{model.__name__}"},
        }
        for name, model in PROVIDER_MODELS.items()
    ]
    schemas = {"settings.schema.json": settings, "agent.schema.json": _schema("Veil agent", Definition)}
    return {name: json.dumps(schema, indent=2) + "\n" for name, schema in schemas.items()}


def _schema(title: str, *models: type[BaseModel]) -> JsonObject:
    _, whole = models_json_schema([(model, "validation") for model in models], schema_generator=_Generator)
    definitions = whole["$defs"]
    root: JsonObject = definitions.pop(models[0].__name__)
    root["properties"]["$schema"] = {"type": "string"}
    for model in (root, *definitions.values()):
        for field in model["properties"].values():
            if "$ref" in field:  # the section states its own defaults
                field.pop("default", None)
    return {"$schema": _Generator.schema_dialect, **root, "title": title, "$defs": definitions}


if __name__ == "__main__":
    for name, text in generate().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
