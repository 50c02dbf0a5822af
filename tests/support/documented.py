"""The names that each release's user docs show, one a line in tests/fixtures/documented."""

from tests.support.recorded import FIXTURES


def documented(*kinds):
    """Of the kinds that begin with these words."""
    files = (FIXTURES / "documented").glob("*.txt")
    return {
        line for path in files for line in path.read_text().splitlines() if line.startswith(kinds)
    }


def keys(value, path):
    """Those of a JSON value, with the type of each value that is no container and not null."""
    if isinstance(value, dict):
        return {path}.union(*(keys(value[key], f"{path}.{key}") for key in value))
    if isinstance(value, list):
        return {path}.union(*(keys(each, f"{path}[]") for each in value))
    kind = {str: "text", bool: "boolean", int: "number", float: "number"}.get(type(value))
    return {path, f"{path}: {kind}"} if kind else {path}
