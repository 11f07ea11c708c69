"""What each `format` comes to. Patterns here are in JavaScript's dialect, as a schema's are."""

_LEAP_YEAR = r"\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00"
_YEAR = r"[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]"
_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = f"(?:(?:{_YEAR})-(?:{_DAY})|(?:{_LEAP_YEAR})-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
# Second 60 exists only on days that no pattern can know, and few parsers take it.
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:[zZ]|[+-]{_MINUTE})"

_HEX = "[0-9a-fA-F]"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_HEXTET = f"{_HEX}{{1,4}}"
_PREFIX = {4: r"/(?:3[0-2]|[12]?\d)", 6: r"/(?:12[0-8]|1[01]\d|[1-9]?\d)"}


def _hextets(least: int, most: int) -> str:
    some = f"{_HEXTET}(?::{_HEXTET}){{{max(least - 1, 0)},{most - 1}}}"
    return "" if not most else some if least else f"(?:{some})?"


_SHORTENED = "|".join(f"{_hextets(n, n)}::{_hextets(0, 7 - n)}" for n in range(8))
_IPV6 = f"(?:{_hextets(8, 8)}|{_SHORTENED})"
_INTERFACE = {4: _IPV4 + _PREFIX[4], 6: _IPV6 + _PREFIX[6]}


def _ipv4_network(prefix: int) -> str:
    """An address with no bit set beyond the prefix."""
    whole, bits = divmod(prefix, 8)
    partial = f"(?:{'|'.join(map(str, range(0, 256, 256 >> bits)))})"
    return r"\.".join([*[_BYTE] * whole, partial, "0", "0", "0"][:4]) + f"/{prefix}"


_NETWORK = {
    4: "|".join(map(_ipv4_network, range(33))),
    6: "|".join(f"{_hextets(n, n)}::/{16 * n}" for n in range(8)) + f"|{_IPV6}/128",
}
_URI_TEXT = rf"(?:[\w.~!$&'()*+,;=@-]|%{_HEX}{{2}})"
_URI_TAIL = rf"(?:\?(?:{_URI_TEXT}|[/:?])*)?(?:#(?:{_URI_TEXT}|[/:?])*)?"
_NAME = r"[A-Za-z0-9]+(?:[.-][A-Za-z0-9]+)*"
_HOST = rf"{_NAME}(?::[1-9]\d{{0,3}})?"
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*"
_PATH = f"(?:/(?:{_URI_TEXT}|:)*)*"
_RELATIVE = f"(?:{_URI_TEXT}+{_PATH}|/(?:{_URI_TEXT}+{_PATH})?)?"
_URI_REFERENCE = f"(?:(?:{_SCHEME}:)?//{_HOST}{_PATH}|(?:{_SCHEME}:)?{_RELATIVE}){_URI_TAIL}"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


def _uuid(version: int) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


_WHOLE = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    # Beside llguidance's own pattern, this keeps a duration within what parsers hold.
    "duration": r"P(?:T|\d{1,6}[YMWDH]|\d{1,9}S)+",
    "uri-reference": _URI_REFERENCE,
    "iri-reference": _URI_REFERENCE,
    "uri-template": rf"(?:[\w.~!$&()*+,;=@/:?#-]|%{_HEX}{{2}}|\{{[+#./;?&]?\w+(?:,\w+)*\*?\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]\d{{0,8}})(?:#|{_POINTER})",
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "jwt": r"[\w-]+\.[\w-]+\.[\w-]*",
    "color": f"#(?:{_HEX}{{3}}){{1,2}}",
    "fraction": r"-?\d{1,17}(?:/[1-9]\d{0,16}|\.\d{1,17})?",
    "name-email": rf"(?:\w+ )+<[\w+-]+(?:\.[\w+-]+)*@{_NAME}\.[A-Za-z]{{2,}}>",
    "multi-host-uri": rf"{_SCHEME}://(?:\w+(?::\w*)?@)?{_HOST}(?:,{_HOST})*(?:/[\w.-]*)?{_URI_TAIL}",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipvanyinterface": "|".join(_INTERFACE.values()),
    "ipvanynetwork": "|".join(_NETWORK.values()),
    **{f"ipv{version}interface": pattern for version, pattern in _INTERFACE.items()},
    **{f"ipv{version}network": pattern for version, pattern in _NETWORK.items()},
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
}
PATTERNS = {name: f"^(?:{pattern})$" for name, pattern in _WHOLE.items()}

_SHORT_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,39}[a-zA-Z0-9])?"
_CLOCK = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_BUILT_IN = {
    "duration": rf"P(?:\d+W|{_CLOCK}|(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_CLOCK})?)",
    "email": rf"[\w'+-]+(?:\.[\w'+-]+)*@{_NAME}\.[A-Za-z]{{2,}}",
    "hostname": rf"{_SHORT_LABEL}(?:\.{_SHORT_LABEL}){{0,5}}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": rf"{_SCHEME}:(?://(?:{_NAME}(?::\d{{1,5}})?)?{_PATH}|{_RELATIVE}){_URI_TAIL}",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
BUILT_IN = {name: f"^(?:{pattern})$" for name, pattern in _BUILT_IN.items()}
"""Those that llguidance has a pattern for in JSON, and ours for a string outside JSON."""
STANDARD = BUILT_IN.keys() | {"date", "time", "date-time"}
"""These hold even beside a `pattern`, which is taken to define any other format."""

NARROWED = {
    "byte": "base64",
    "guid": "uuid",
    "idn-email": "email",
    "idn-hostname": "hostname",
    "iri": "uri",
    "url": "uri",
}
"""Another name for a format, or a wider format whose usual values are those of the narrower."""

ANY_TEXT = {
    *("path", "file-path", "directory-path", "password", "binary", "unknown"),
    *("int32", "int64", "uint32", "uint64", "float", "double"),  # These say nothing of a string.
}

_ZOD_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_EMOJI = r"[\p{Extended_Pictographic}\p{Emoji_Component}]"
WITHOUT_LOOK_AHEAD = {
    # pydantic's Decimal
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(?:\d{1,17}(?:\.\d{0,17})?|\.\d{1,17})$",
    # zod's email, hostname, duration and emoji
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]" + _ZOD_DOMAIN: (
        r"^(?:[\w'+-]+\.)*[\w'+-]*[\w+-]" + _ZOD_DOMAIN
    ),
    rf"^(?=.{{1,253}}\.?$){_LABEL}(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{{0,61}}[0-9a-zA-Z])?)*\.?$": (
        BUILT_IN["hostname"]
    ),
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (
        r"^P(?:\d+W|(?:\d+Y)?(?:\d+M)?(?:\d+D|(?:\d+D)?T(?:\d+H)?(?:\d+M)?\d+S"
        r"|(?:\d+D)?T(?:\d+H|(?:\d+H)?\d+M))|\d+Y|(?:\d+Y)?\d+M)$"
    ),
    rf"^(?=[\s\S]*[\p{{Extended_Pictographic}}\p{{Regional_Indicator}}\u20E3]){_EMOJI}+$": (
        rf"^[\p{{Extended_Pictographic}}\p{{Regional_Indicator}}]{_EMOJI}*$"
    ),
}
"""What generators write for their standard types, and a pattern whose texts all match that."""
