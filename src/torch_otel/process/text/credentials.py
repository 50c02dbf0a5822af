"""Takes credentials out of a text, and leaves the rest of it to explain what went wrong.

It goes by where a secret stands (in a URL, a header, or after a name such as `password`) and by the
shapes that well-known services give their tokens. Every pattern takes time in proportion to the text.
"""

from __future__ import annotations

import re

from torch_otel.process.text.source_files import MASK

_SECRET_NAME = re.compile(
    r"""(
        (^|[_.-]|u0026)(pass|pwd|pw|auth|sig|sas|pat|jwt|dsn) | (?-i:[a-z](Pass|Pwd))
        | credentials? | signature | authorization | cookies? | bearer
        | token | (api|access|auth|refresh)[_.-]?tokens | session[_.-]?id | connection[_.-]?string
    )([_.-]?(value|base|b64|\d+))?$
    | ( pass(word|wd|phrase|code) | secret | (?-i:[A-Z\d]_KEY|_TOKEN(?!S))
        | (api|access|account|private|secret|client|master|license|signing|encryption
           |subscription|storage|auth|app|wandb|ssh|session)[_.-]?key
    )s?\d*([_.-][a-z\d]+)?$
    | access[_.-]?key[_.-]?id$""",
    re.IGNORECASE | re.VERBOSE,
)
_ORDINARY_NAME = re.compile(
    # A model's special tokens and its passes are no secrets, and often the point of the message.
    r"""(^|[_.-])(bos|eos|eot|pad|unk|sep|cls|class|mask|image|special|start|stop|end|next|per)_token$
    | (forward|backward|fwd|bwd|first|second)_pass$
    | (?<!access_key)(?<!session)_(ids?|file|path|dir|name|url|type|length)$""",
    re.IGNORECASE | re.VERBOSE,
)
_SECRET_PARAMETERS = ("key", "code", "policy", "s", "t")
"""Too common as names elsewhere, and signatures in a URL."""
_LONGEST_PLAIN_PARAMETER = 15
_HEADERS = ("authorization", "cookie")
_PASSWORDS = ("password", "passwd", "passphrase", "pwd", "secret", "key")
"""What follows one of these may be a plain word, and still the secret."""
_NO_VALUES = ("None", "True", "False", "null", "true", "false")

_NAME_AND_SIGN = re.compile(
    r"""(?<![\w.-])(?P<name>((?i:api|access|secret|private)[ ](?=[Kk]ey:))?[\w.-]{1,80})
    (?P<sign> \\*["'][ ]?:\s{0,40} | :[ ]str[ ]=[ ]  # "a": "b", a: str = "b"
        | (\\*["'])?\]?[ \t]{0,40}(=>|==?|:(?!//|:))[ \t]{0,8}  # a=b, a: b, env["a"] = b
        | \\*["'],[ \t]?(?=b?\\*["']) | [ \t]{1,8} | > )  # ("a", "b"), --a b, <a>b</a>""",
    re.VERBOSE,
)
_STRING = re.compile(
    r"""[rbuf]{0,2}(?P<quote>\"{3}|'{3}|\\{0,3}["'])(?P<inside>((?!(?P=quote))(\\.|.))*)"""
)
_OPENING = re.compile(r"[\w.]{0,80}\(|[\[{]")
_BRACKET_OR_STRING = re.compile(r"""[(\[{}\])]|"[^"\n]*"|'[^'\n]*'""")
_WORD = re.compile(r"""((?![&,;][\w.-]{1,80}=|["'][,:]|</)\S)+""")
_HEADERS_VALUE = re.compile(r"(([A-Za-z]{1,10}|AWS4[\w-]*) +)?\S+( \S{1,80}=\S+)*")
_PUNCTUATION = "\"')]},;."
_SENTENCE = re.compile(r"(?!(?i:bearer|basic|token|digest) )([A-Z]?[a-z]{1,11}|[A-Z]{3,4}) \w")
_TOKEN_OF_A_MODEL = re.compile(r"-?[\d.]{1,7}|<.*>")
_PAIRS_END = re.compile(r"""\\*["'][)\]]""")
_QUERY_VALUE = re.compile(r"(?<=[?&#])(?P<name>[\w.%;-]{1,80})=(?P<value>[^\s&#\"'<>)]+)")
_PATTERNS = [
    re.compile(pattern, re.VERBOSE)
    for pattern in (
        r"""-----BEGIN\ [A-Z ]{0,30}PRIVATE\ KEY[A-Z ]{0,10}-----(?!\ [a-z]+\ )
            (?P<secret>([^-]|-(?!----END))+)""",
        # A URL's user and password, which people often leave unescaped. It may have been cut short.
        r""":\\?/\\?/(?P<secret>
            [^\s/:]{0,200}:(?!\d{1,5}([/?\#\s"')]|$))[^\s]{1,500}(?=@)
            | [^\s/]{1,2000}(?=@) | [^\s/:@\[]{1,200}:[^\s/@\d][^\s/@]{0,500}$)""",
        r"(?<![\w.:/-])[\w.-]{1,80}:(?P<secret>[^\s:@/]{1,200})@(?!sha256:)(?=\w)",
        # One URL inside another.
        r"(?i)%3A%2F%2F(?P<secret>[^\s/]{1,500}?)%40",
        r"""(?i)(token|sig|signature|key|password|secret)%3D(?P<secret>((?!%26)[^\s&"'])+)""",
        r"""(?<![\w-])(-u|--user)["',\ =]{1,4}[\w.@-]{1,80}:(?P<secret>[^\s"']+)""",
        r"""(wandb["',\ ]{1,4}login["',]{0,2}|key\ provided:)\ ["']?(?P<secret>\w[\w-]{7,})""",
        r"\b(?i:bearer)\ (?P<secret>(?![A-Z]?[a-z]{1,15}\b)[\w.~+/=-]{8,})",
        r"\b(Basic|Token)\ (?P<secret>(?![A-Za-z_]{1,15}\b(?!=))[\w.~+/=-]{8,})",
        r"(hooks\.slack\.com/services/|discord\.com/api/webhooks/|api\.telegram\.org/bot)(?P<secret>[\w/:-]+)",
        # At the start of a word or after an escape, and not a folder's short name.
        r"""((?<![\w-])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))(?!(?<=/)[\w-]{1,30}/)(?P<secret>
            (hf|api_org|gsk|r8|npm)_(?![a-z]+(\b|_))[A-Za-z0-9]{8,} | hf_[a-z]{30,}
            | (gh[pousr]|github_pat|wandb_v1|[sr]k_live|[sr]k_test|dckr_pat)_\w{8,}
            | (sk|glpat|nvapi|xox[abeprs]|xapp|xai|pypi)-[\w-]{16,}
            | (AKIA|ASIA)[A-Z0-9]{12,} | AIza[\w-]{20,} | dapi[0-9a-f]{32}
            | (ya29|hvs|SG)\.[\w.-]{20,} | eyJ[\w-]{8,}\.[\w.-]{8,}
        )""",
    )
]


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None and not _ORDINARY_NAME.search(name)


def removed_from(text: str) -> str:
    for pattern in _PATTERNS:
        text = pattern.sub(_mask_secret, text)
    return _mask_named_values(_QUERY_VALUE.sub(_mask_parameter, text))


def _mask_secret(found: re.Match[str]) -> str:
    start, end = found.span("secret")
    return found.string[found.start() : start] + MASK + found.string[end : found.end()]


def _mask_parameter(found: re.Match[str]) -> str:
    """Services name their signatures as they please, so any long value counts as one."""
    name, is_long = found["name"], len(found["value"]) > _LONGEST_PLAIN_PARAMETER
    is_secret = is_long or is_secret_name(name) or name.lower() in _SECRET_PARAMETERS
    return f"{name}={MASK}" if is_secret else found[0]


def _mask_named_values(text: str) -> str:
    pieces, kept_until = [], 0
    for named in _NAME_AND_SIGN.finditer(text):
        if named.end() > kept_until and _names_a_secret(named):
            start, end = _value_after(named)
            if start < end:
                pieces += [text[kept_until:start], MASK]
                kept_until = end
    return "".join(pieces) + text[kept_until:]


def _names_a_secret(named: re.Match[str]) -> bool:
    text, name, sign = named.string, named["name"].lower(), named["sign"]
    before, is_flag = text[max(named.start() - 3, 0) : named.start()], name.startswith("--")
    if (sign.isspace() and not is_flag) or not is_secret_name(named["name"].replace(" ", "_")):
        return False
    if sign == ">":
        return before.endswith("<")
    if "," in sign and not is_flag:  # a pair, and not any list of names
        value = _STRING.match(text, named.end())
        return bool({"(", "["} & set(before) and value and _PAIRS_END.match(text, value.end()))
    if (
        sign == ": "
    ):  # which is also how a sentence gives a reason, and torch a function's signature
        is_reason = not name.endswith(_PASSWORDS) and _SENTENCE.match(text, named.end())
        return name != "signature" and not is_reason
    return True


def _value_after(named: re.Match[str]) -> tuple[int, int]:
    text, name, start = named.string, named["name"].lower(), named.end()
    if string := _STRING.match(text, start):
        return string.span("inside")
    if opening := _OPENING.match(text, start):
        return opening.end(), _closing_bracket(text, opening.end())
    found = (_HEADERS_VALUE if name.endswith(_HEADERS) else _WORD).match(text, start)
    value = found[0].rstrip(_PUNCTUATION) if found else ""
    is_plain = value in _NO_VALUES or (
        name.endswith("token") and _TOKEN_OF_A_MODEL.fullmatch(value)
    )
    return start, start if is_plain else start + len(value)


def _closing_bracket(text: str, start: int) -> int:
    depth = 1
    for found in _BRACKET_OR_STRING.finditer(text, start):
        depth += (found[0] in "([{") - (found[0] in ")]}")
        if not depth:
            return found.start()
    return len(text)
