"""Restates in keywords that llguidance enforces what a JSON schema says in ones that it does not.

The result allows only outputs that the original allows. What cannot be restated stays, and llguidance refuses it.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

type Schema = dict[str, Any]

_MAX_ARRANGEMENTS = 400
"""Of a set's members. The parser follows all of them at once."""
_ENFORCED_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_BASE64 = "^({0}{{4}})*({0}{{2}}==|{0}{{3}}=)?$"
_FORMAT_PATTERNS = {
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment"}
_HOLD_BY_NAME = ("$defs", "definitions", "properties", "patternProperties")
_HOLD = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_REMEDIES = {
    "uniqueItems": "It can be only for items from a list of up to 12 values. Use a list in place of the set.",
    "propertyNames": "It can be only for a list of keys, or for one of a pattern, a length and a UUID. Leave it out.",
    "oneOf": "An output could match two of its choices. Give each a tag with a value of its own, or use anyOf.",
}


def restate(root: Schema) -> None:
    """In place."""
    for _, schema in list(parts(root)):
        if isinstance(schema.get("oneOf"), list):
            _require_tag(schema, root)
        if "uniqueItems" in schema:
            _list_arrangements(schema, root)
        if "propertyNames" in schema:
            _name_keys(schema, root)
        if isinstance(name := schema.get("format"), str) and name not in _ENFORCED_FORMATS:
            del schema["format"]  # To JSON Schema, a format that is not known is a note.
            if name in _FORMAT_PATTERNS:
                _also(schema, {"pattern": _FORMAT_PATTERNS[name]})


def explain(error: str, root: Schema) -> str | None:
    """llguidance's refusal of a keyword, with the keyword's place and a remedy."""
    if not (match := re.match(r'Unimplemented keys: \["([^"]+)"|(oneOf) constraints', error)):
        return None
    keyword = match[1] or match[2]
    place = next((f" at {path}" for path, schema in parts(root) if keyword in schema), "")
    return f"has {keyword}{place}, which cannot be enforced. {_REMEDIES.get(keyword, 'Leave it out.')}"


def parts(schema: object, path: str = "#") -> Iterator[tuple[str, Schema]]:
    """The schema and those within it. A property or a constant that is spelled like a keyword is not one."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from parts(item, f"{path}/{index}")
    elif isinstance(schema, dict):
        yield path, schema
        for keyword, value in schema.items():
            if keyword in _HOLD:
                yield from parts(value, f"{path}/{keyword}")
            elif keyword in _HOLD_BY_NAME and isinstance(value, dict):
                for name, item in value.items():
                    yield from parts(item, f"{path}/{keyword}/{name}")


def without_notes(schema: Schema) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword not in _NOTES}


def standing_alone(part: Any, root: Schema) -> Schema:
    """A part of a schema as a schema of its own, in which its references still resolve."""
    alone: Schema = {"allOf": [json.loads(json.dumps(part))]}
    if any("$ref" in schema for _, schema in parts(alone)):
        alone["$defs"] = {"root": json.loads(json.dumps(root))}
        for _, schema in parts(alone):
            if isinstance(reference := schema.get("$ref"), str) and reference.partition("/")[0] == "#":
                schema["$ref"] = f"#/$defs/root{reference[1:]}"
    return alone


def _require_tag(schema: Schema, root: Schema) -> None:
    """Objects that must each have a tag, with values of their own, exclude each other. Then `oneOf` is `anyOf`."""
    choices = [list(alternatives(choice, root)) for choice in schema["oneOf"]]
    objects = list(itertools.chain(*choices))
    if not objects or any(each.get("type") != "object" for each in objects):
        return
    named = schema["discriminator"].get("propertyName") if isinstance(schema.get("discriminator"), dict) else None
    for tag in [named] if named else objects[0].get("properties", ()):
        values = [[listed_values(each.get("properties", {}).get(tag), root) for each in choice] for choice in choices]
        if not all(map(all, values)):
            continue
        own = [set(map(_identity, itertools.chain(*choice))) for choice in values]
        if sum(map(len, own)) == len(set().union(*own)):
            for each in objects:
                each["required"] = list(dict.fromkeys([*each.get("required", ()), tag]))
            schema.pop("discriminator", None)  # llguidance takes no keyword beside a choice that refers to itself.
            _also(schema, {"anyOf": schema.pop("oneOf")})
            return


def _list_arrangements(schema: Schema, root: Schema) -> None:
    if schema["uniqueItems"] is False or schema.get("maxItems") in (0, 1):
        del schema["uniqueItems"]
    elif "prefixItems" not in schema and (values := listed_values(schema.get("items"), root)):
        sizes = range(schema.get("minItems", 0), min(schema.get("maxItems", len(values)), len(values)) + 1)
        for arrange in (_in_any_order, _in_listed_order):
            every = (places for size in sizes for places in (arrange(values, size) if size else [[]]))
            if len(found := list(itertools.islice(every, _MAX_ARRANGEMENTS + 1))) <= _MAX_ARRANGEMENTS:
                arrays = [
                    {"prefixItems": [{"enum": place} for place in places], "minItems": size, "maxItems": size}
                    for places in found
                    for size in [len(places)]
                ]
                del schema["uniqueItems"], schema["items"]
                _also(schema, {"anyOf": arrays})
                return


def _in_any_order(values: list[Any], size: int) -> Iterator[list[list[Any]]]:
    """The values that each place of an array may have: one for each but the last, which has all the others."""
    for taken in itertools.permutations(range(len(values)), size - 1):
        yield [*([values[index]] for index in taken), [v for index, v in enumerate(values) if index not in taken]]


def _in_listed_order(values: list[Any], size: int) -> Iterator[list[list[Any]]]:
    """Every second place has one value, and each other place has those that lie between its neighbours'."""
    for taken in itertools.combinations(range(len(values)), size // 2):
        places, start = [], 0
        for index in taken:
            places += [values[start:index], [values[index]]]
            start = index + 1
        if all(places := [*places, values[start:]][:size]):
            yield places


def _name_keys(schema: Schema, root: Schema) -> None:
    if "patternProperties" in schema:
        return
    names, others = target(schema["propertyNames"], root), schema.get("additionalProperties", True)
    rules = without_notes(names)
    if rules.get("type") == "string":
        del rules["type"]
    if isinstance(name := rules.get("format"), str):
        pattern = _UUID % "[1-8]" if name == "uuid" else _FORMAT_PATTERNS.get(name)
        if pattern and "pattern" not in rules:
            rules["pattern"] = pattern
            del rules["format"]
        elif not pattern and name not in _ENFORCED_FORMATS:
            del rules["format"]
    if rules and rules.keys() <= {"minLength", "maxLength"}:
        rules = {"pattern": f"^(?s:.){{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"}

    if values := listed_values(names, root):
        # Pydantic lists the keys of a dict[IntEnum, ...] as numbers, and reads them from their text.
        keys = [value if isinstance(value, str) else json.dumps(value) for value in values]
        own = schema.get("properties", {})
        properties = {key: value for key, value in own.items() if key in keys}
        properties |= {key: others for key in keys if key not in own}
        schema.update(properties=properties, additionalProperties=False)
    elif rules.keys() == {"pattern"} and not schema.get("properties"):
        schema.update(patternProperties={rules["pattern"]: others}, additionalProperties=False)
    elif rules:
        return
    del schema["propertyNames"]


def listed_values(schema: object, root: Schema) -> list[Any]:
    """All the scalars that a schema allows, each once. Empty unless it lists them."""
    found = []
    for each in alternatives(schema, root):
        kinds = {"boolean": [True, False], "null": [None]}
        listed = [each["const"]] if "const" in each else each.get("enum", kinds.get(str(each.get("type"))))
        if not listed or each.keys() - _NOTES - {"type", "enum", "const"}:
            return []
        allowed = each.get("type")
        allowed = [allowed] if isinstance(allowed, str) else allowed
        found += [value for value in listed if allowed is None or not types_of(value).isdisjoint(allowed)]
    if any(isinstance(value, list | dict) for value in found):
        return []
    return list({_identity(value): value for value in found}.values())


def types_of(value: object) -> set[str]:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return {"number", "integer"} if value == int(value) else {"number"}
    return {{str: "string", bool: "boolean", list: "array", dict: "object"}.get(type(value), "null")}


def _identity(value: object) -> tuple[bool, object]:
    """In JSON, 1 is 1.0 but is not true."""
    return isinstance(value, bool), value


def alternatives(schema: object, root: Schema, above: tuple[int, ...] = ()) -> Iterator[Schema]:
    """The choices of a union, through the unions within it."""
    own = target(schema, root)
    keywords = own.keys() - _NOTES - {"discriminator"}
    if keywords in ({"anyOf"}, {"oneOf"}) and id(own) not in above:
        for choice in own[keywords.pop()]:
            yield from alternatives(choice, root, (*above, id(own)))
    else:
        yield own


def target(schema: Any, root: Schema) -> Schema:
    """What a bare reference into this document stands for. Any other schema stands for itself."""
    seen = set()
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):  # llguidance names a bad reference.
        while isinstance(schema, dict) and schema.keys() - _NOTES == {"$ref"} and id(schema) not in seen:
            seen.add(id(schema))
            document, *steps = unquote(schema["$ref"]).split("/")
            if document != "#":
                break
            node: Any = root
            for step in steps:
                node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
            schema = node
    return schema if isinstance(schema, dict) else {"not": {}} if schema is False else {}


def _also(schema: Schema, more: Schema) -> None:
    if schema.keys() & more.keys():
        schema["allOf"] = [*schema.get("allOf", ()), more]
    else:
        schema |= more
