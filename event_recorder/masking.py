"""Keeping secrets out of recordings, which get shared."""

import re
from collections.abc import Sequence
from functools import lru_cache

MASK = "***"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS = re.compile(r"secret|passw(or)?d|passphrase|credential|authori[sz]ation|(api|access|private)[-_. ]?key", re.I)
#: A name that ends in one of these is a secret's, unless the word before shows it to be about text or data.
_ENDINGS = frozenset({"token", "key", "auth", "pwd", "pass", "cookie", "bearer", "sig", "signature"})
_FILLERS = frozenset({"value", "val", "string", "str", "header"})
_HARMLESS_BEFORE = frozenset(
    {
        *("pad", "eos", "bos", "unk", "mask", "cls", "sep", "special", "start", "end", "next", "last", "first"),
        *("per", "to", "sort", "metric", "score", "label", "target", "image", "text", "data", "input", "output"),
        *("loss", "monitor", "batch", "model", "state", "cache", "column", "forward", "backward", "single"),
        *("second", "low", "high"),
    }
)

#: A password may hold slashes, as base64 does, but then it does not begin like a port.
_URL_PASSWORD = re.compile(r"(?<=://)(?:([^/\s:@]*):(?:[^/\s]+|(?!\d+/)[^\s@]+)|[^/\s]+)@")
_SCHEME = re.compile(r"\b(Bearer|Basic) +[\w.~+/=-]{6,}|\b(bearer) +(?=\S*\d)[\w.~+/=-]{6,}")
_KNOWN_PREFIX = re.compile(
    r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA|wandb_v1_)(?=[\w-]*[A-Z\d])[\w-]{16,}"
)
_NAME = re.compile(r"""(?<![\w.-])([\w.-]{1,100})(?:\\*["']?\s*:\s*|[ \t]*=(?!=)[ \t]*)""")
_OPTION = re.compile(r"[+~]*[\w.-]+")
#: In `Authorization: Token x`, the secret is the second word.
_SCHEME_NAME = re.compile(r"[A-Za-z][\w-]{1,30} +(?=[^\s,;])")
#: In a traceback's line of source, as in `key = batch[0]`, the value is code.
_CODE = re.compile(r"(?<=\s)[A-Za-z_][\w.]*[(\[]")
_VALUE = re.compile(r"""(\\*["'])(.*?)(?:(?<!\\)\1|$)|[^\s"'&,;(){}\[\]]+""")


@lru_cache(maxsize=1024)
def is_secret(name: str) -> bool:
    """`hf_token` and `wandb-key` name secrets; `tokenizer`, `token_loss` and `pad_token` do not."""
    if _ALWAYS.search(name):
        return True
    words = [word.lower() for word in _WORD.findall(name)]
    while words and words[-1] in _FILLERS:
        words.pop()
    if not words or not (words[-1] in _ENDINGS or words[-1].endswith("token")):
        return False
    return _HARMLESS_BEFORE.isdisjoint(words[-2:-1])


def announces_secret(word: str) -> bool:
    """Whether a list's next item is a secret. A bare `key` or `pass` is too often just one of its items."""
    return _OPTION.fullmatch(word) is not None and word.lower() not in _ENDINGS and is_secret(word)


def mask_text(text: str) -> str:
    """Hide passwords in URLs, bearer tokens, well-known kinds of key, and the values of `name=...` and `name: ...`."""
    text = _URL_PASSWORD.sub(lambda match: f"{match[1]}:{MASK}@" if match[1] else f"{MASK}@", text)
    text = _SCHEME.sub(lambda match: f"{match[1] or match[2]} {MASK}", text)
    text = _KNOWN_PREFIX.sub(MASK, text)
    pieces, done = [], 0
    for name in _NAME.finditer(text):
        if name.start() < done or not is_secret(name[1]) or _CODE.match(text, name.end()):
            continue
        scheme = _SCHEME_NAME.match(text, name.end()) if "authori" in name[1].lower() else None
        if (value := _VALUE.match(text, (scheme or name).end())) is not None:
            start, end = value.span(2) if value[1] else value.span()
            pieces += [text[done:start], MASK]
            done = end
    return "".join(pieces) + text[done:]


def mask_arguments(arguments: Sequence[str]) -> list[str]:
    """As `mask_text`, and also the argument after a secret's name, as in `--token X` and `WANDB.API_KEY X`."""
    masked = []
    hide_next = False
    for position, argument in enumerate(arguments):
        name, equals, _ = argument.partition("=")
        names_secret = _OPTION.fullmatch(name) is not None and is_secret(name)
        if hide_next and not argument.startswith("--"):
            masked.append(MASK)
            hide_next = False
        else:
            masked.append(f"{name}={MASK}" if equals and names_secret else mask_text(argument))
            hide_next = names_secret and not equals and position + 1 < len(arguments) and not name.endswith(".py")
    return masked
