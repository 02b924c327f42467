"""YAML as a tree of strings.

PyYAML would read `1e-4` as text, `no` as false and `010` as 8. Here every scalar stays as it was
typed, and the schema, which knows what each key holds, gives it a type.
"""

import contextlib
from typing import Any

import yaml

from ..errors import UserError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000  # after aliases are expanded
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map", "int", "float", "bool", "null")}


def parse_yaml(text: str, origin: str) -> Any:
    """Dicts, lists and strings. A key without a value holds the empty string, as does an empty text."""
    try:
        root = _compose(text.replace("\xa0", " "))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Use spaces, not tabs." if "\\t" in str(error.problem) else ""
        raise UserError(f"{origin}{line}: not valid YAML: {error.problem}.{hint}") from None
    except RecursionError:
        raise UserError(f"{origin}: nested more than {MAX_DEPTH} levels deep.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UserError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}.") from None
    return "" if root is None else _Converter(origin).convert(root, depth=0)


def _compose(text: str) -> Any:
    if yaml.__with_libyaml__:
        with contextlib.suppress(yaml.YAMLError):  # the slow parser explains a mistake better
            return _QuickComposer(text).get_single_node()
    return yaml.compose(text, Loader=yaml.BaseLoader)


class _QuickComposer(yaml.composer.Composer, yaml.resolver.BaseResolver):
    """libyaml's parser under PyYAML's own composer: libyaml's would overflow the C stack on deep nesting."""

    def __init__(self, text: str) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.BaseResolver.__init__(self)
        parser = yaml.CBaseLoader(text)
        self.check_event, self.peek_event, self.get_event = parser.check_event, parser.peek_event, parser.get_event


class _Converter:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.values = 0

    def refuse(self, node: yaml.Node, problem: str) -> UserError:
        return UserError(f"{self.origin}, line {node.start_mark.line + 1}: {problem}.")

    def convert(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        if self.values > MAX_VALUES:
            raise self.refuse(node, f"the file expands to more than {MAX_VALUES} values")
        if depth > MAX_DEPTH:
            raise self.refuse(node, f"nested more than {MAX_DEPTH} levels deep")
        if node.tag not in _PLAIN_TAGS:
            raise self.refuse(node, f"the tag {node.tag} is not allowed")
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        return self.convert_mapping(node, depth)

    def convert_mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.refuse(key, "a key must be a plain name")
            if key.value in mapping:
                raise self.refuse(key, f"the key {key.value!r} is repeated")
            mapping[key.value] = self.convert(value, depth + 1)
        merged = mapping.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                raise self.refuse(node, "'<<' merges mappings only")
            mapping = base | mapping
        return mapping
