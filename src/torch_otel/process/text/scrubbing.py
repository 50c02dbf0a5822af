"""The one way out for free text: messages, stacks, source lines, guards, names and attributes.

`outgoing` applies `EXPORT_TEXT`. `SpanWriter` and the meters pass everything through it, so a new
attribute is scrubbed unless it is listed here.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch_otel.model import names, settings
from torch_otel.model.limits import MOST_TEXT
from torch_otel.model.records import Attributes, Failure, Place
from torch_otel.process.text import credentials, source_files
from torch_otel.process.text.source_files import MASK

Kind = Literal["name", "message", "guard"]

_KINDS: dict[str, Kind] = {
    "exception.message": "message",
    "exception.stacktrace": "message",
    names.DDP + "error": "message",
    names.PLAN_PREFIX + "partition_error": "message",
    names.COMPILE_GUARD: "guard",
}
_PREPARED = (
    names.RUN_ID,
    names.STEP_BLOCKS,
    names.STEP_OUTLINE,
    names.RUN_CALLS,
    names.RUN_GROUPS,
    names.RUN_INTERRUPTIONS,
    names.RUN_PLACES,
    names.RUN_OBSERVED,
    names.TRAIL,
    names.LAST_CALLS,
    names.STACK,
    names.STALL_GROUPS,
    names.STALL_HISTORY,
    names.STALL_IN_FLIGHT,
    names.STALL_AUTOGRAD_STACK,
    names.STALL_WORKER_STACK,
    names.STALL_ERROR_STACK,
)
"""Our own encodings, which masking would break. Any free text in them has been through here."""
_TORCHS_OWN_WORDS = re.compile(
    r"DataLoader worker \(pid(\(s\))? [\d, ]+\) (is killed by signal: \w+( fault| error)?|exited unexpectedly)"
    r"|Expected to have finished reduction in the prior iteration|failed to pass monitoredBarrier"
    r"|(DataLoader )?timed out|timeout|((CUDA|HIP|XPU) )?out of memory|can(no|')t allocate memory"
    r"|bad_alloc|^exit code -?\d+$",
    re.IGNORECASE,
)
"""All that is left of a message under `none`. Without them, the report would blame the wrong rank."""
_FRAME = re.compile(
    r'^(?P<indent>[ |]*)File "(?P<file>[^"\n]*)", line (?P<line>\d{1,9})(, in [^\n]*)?$'
    r"(?P<source>(\n(?P=indent) [^\n]*)*)",
    re.MULTILINE,
)
_QUOTED = re.compile(r"""(?<!\w)[rbfu]{0,2}(?P<quote>["'])((?!(?P=quote))(\\.|.))*(?P=quote)?""")
_NAME_OR_QUOTED = re.compile(
    r"""(?P<name>tensor '[\w.\[\]']*'|(?<=[\w\]])\[['"][A-Za-z_]\w{0,40}['"]\])|"""
    + _QUOTED.pattern
)
_LONGEST_CODE = 200
_LONGEST_CACHED = 200


def outgoing(text: str | Place, kind: Kind = "name") -> str:
    """What may leave the process of a text, or of the source line at a place."""
    mode = settings.export_text
    if mode == "all":
        return (source_files.line(*text[:2]) if isinstance(text, Place) else text)[:MOST_TEXT]
    if mode == "none" and (isinstance(text, Place) or kind != "name"):
        is_message = isinstance(text, str) and kind == "message"
        known = _TORCHS_OWN_WORDS.finditer(str(text)) if is_message else ()
        return "; ".join(dict.fromkeys(each[0] for each in known))[:MOST_TEXT]
    if isinstance(text, Place):
        code, comment = source_files.line_without_literals(text.file, text.line)
        return (code + credentials.removed_from(_mask_quoted(comment))).strip()[:MOST_TEXT]
    if kind == "guard":  # it quotes the values that it compared, and the names that hold them
        text = _NAME_OR_QUOTED.sub(lambda found: found["name"] or f'"{MASK}"', text)
    if len(text) <= _LONGEST_CACHED and "\n" not in text:
        return _scrub_short(text)
    return _scrub(text)[:MOST_TEXT]  # cut last, or half a secret would go unrecognized


def attributes(given: Mapping[str, Any]) -> Attributes:
    return {
        name: value if type(value) in (int, float, bool) else _attribute(name, value)
        for name, value in given.items()
    }


def place(at: Place, *, with_code: bool = True) -> dict[str, Any]:
    code = outgoing(at)[:_LONGEST_CODE] if with_code else ""
    return {**at._asdict(), "file": outgoing(at.file), "code": code or None}


def stack(frames: Sequence[Place]) -> str:
    """As Python prints one. Of a long one, the innermost frames."""
    text = ""
    for at in reversed(frames):
        code = outgoing(at)[:_LONGEST_CODE]
        frame = f'  File "{outgoing(at.file)}", line {at.line}, in {at.function}\n'
        frame += f"    {code}\n" if code else ""
        if len(text) + len(frame) > MOST_TEXT:
            break
        text = frame + text
    return text


def traceback(failure: Failure) -> str:
    """Its stack, after the exceptions that led to it as far as there is room."""
    text, cause = stack(failure.stack), failure.cause
    while cause is not None:
        earlier = f"{stack(cause.stack)}{cause.type}: {outgoing(cause.message, 'message')}\n"
        earlier += "\nThat led to:\n\n"
        if len(text) + len(earlier) > MOST_TEXT:
            break
        text, cause = earlier + text, cause.cause
    return text


def _attribute(name: str, value: Any) -> Any:
    is_prepared, is_secret = _treatment(name)
    if is_prepared:
        return value
    if isinstance(value, str):
        is_secret = is_secret and settings.export_text != "all"
        return MASK if is_secret else outgoing(value, _KINDS.get(name, "name"))
    if isinstance(value, list | tuple):
        return [_attribute(name, each) for each in value]
    return attributes(value) if isinstance(value, dict) else value


@functools.lru_cache(maxsize=1024)
def _treatment(name: str) -> tuple[bool, bool]:
    return name.startswith(_PREPARED), credentials.is_secret_name(name)


def _mask_quoted(text: str) -> str:
    return _QUOTED.sub(f'"{MASK}"', text)


def _scrub(text: str) -> str:
    """A message may hold a whole traceback, as that of a loader's worker does."""
    pieces, done = [], 0
    for frame in _FRAME.finditer(text):
        pieces += [credentials.removed_from(text[done : frame.start("source")]), _source_of(frame)]
        done = frame.end()
    return "".join(pieces) + credentials.removed_from(text[done:])


_scrub_short = functools.lru_cache(maxsize=1024)(_scrub)


def _source_of(frame: re.Match[str]) -> str:
    """Only a line that the text quotes already, so that a message can't have us export a file."""
    at = Place(frame["file"], int(frame["line"]), "")
    quoted = frame["source"].lstrip("\n |").partition("\n")[0].strip()
    if quoted and at.file.endswith(".py") and quoted == source_files.line(at.file, at.line):
        return f"\n{frame['indent']}  {outgoing(at)}"
    return ""
