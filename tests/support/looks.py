"""All that introspection can tell of a callable."""

import inspect
import pickle

PREDICATES = [name for name in dir(inspect) if name.startswith("is") and name != "isawaitable"]
ATTRIBUTES = "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"


def looks(function):
    code = getattr(function, "__code__", None)
    return {
        **{name: getattr(function, name, None) for name in ATTRIBUTES},
        **{name: _outcome(getattr(inspect, name), function) for name in PREDICATES},
        "annotations": _outcome(inspect.get_annotations, function),
        "attributes": sorted(set(getattr(function, "__dict__", ())) - {"__wrapped__"}),
        "signature": _outcome(lambda f: str(inspect.signature(f)), function),
        "specification": _outcome(lambda f: inspect.getfullargspec(f)[:6], function),
        "code": code and (code.co_name, code.co_posonlyargcount, inspect.getargs(code)),
        "source": _outcome(inspect.getsource, function),
        "pickle": _outcome(pickle.dumps, function),
        "unpickled": _outcome(lambda f: pickle.loads(pickle.dumps(f)) == f, function),
    }


def _outcome(look, function):
    try:
        return look(function)
    except Exception as error:
        return type(error).__name__
