"""Mutations of bytes, of text and of zip archives. Each function takes a `random.Random`, and returns new bytes."""

import re
import zipfile
from io import BytesIO

BOUNDARY_INTEGERS = [
    *(-1, 0, 1, 2, 3, 4, 8, 1000, 50_000, 10**7, 10**8, 199_999_999),
    *(2**bit_count + offset for bit_count in (7, 8, 15, 16, 31, 32, 63, 64) for offset in (-1, 0)),
]
_NUMBER_TOKENS = [
    *(str(value).encode() for value in BOUNDARY_INTEGERS),
    *b"nan inf -inf 1e308 -1e308 1e999 1e-320 1e39 -0 0.5 1,5 1,234 1.234.567 0x10 1_0 +1 1e true NA - #N/A".split(),
    *(text.encode() for text in ("9" * 400, "9" * 5000, "\u22121", "\u00b2", "\u0663", "")),
]
_SYNTAX_TOKENS = [
    *(bytes([character]) for character in b" \t\n\r,;|\"'#%/\\[]()=:@_-.0xe\0\x0b\x0c\x1a\x1c\xff"),
    *(
        text.encode()
        for text in ("\r\n", '""', ' "', "1 ", "1,", "//", "---", " in ", "\ufeff", "\xa0", "\x85", "\u2028")
    ),
]


def apply_mutations(generator, contents, *mutators):
    """Apply 0 to 8 randomly selected `mutators`. Few are likely, so that most inputs pass the first checks."""
    for _ in range(generator.choice([0, 1, 1, 1, 1, 2, 2, 3, 4, 8])):
        contents = generator.choice(mutators)(generator, contents)
    return contents


def draw_index(generator, length):
    """Return an index that is uniform, near the start or near the end, where formats have their metadata."""
    distance = int((length + 1) ** generator.random()) - 1
    return generator.choice([int(length * generator.random()), distance, distance, max(length - 1 - distance, 0)])


def mutate_bytes(generator, contents):
    """Truncate `contents`, or replace, delete or repeat a few bytes."""
    start = draw_index(generator, len(contents))
    length = generator.choice([1, 2, 4, 8])
    removed = contents[start : start + length]
    match generator.randrange(10):
        case 0:
            return contents[:start]
        case 1:
            replacement = b""
        case 2:
            replacement = removed * generator.choice([2, 3, 200])
        case 3:
            replacement = generator.randbytes(length)
        case 4 | 5:
            replacement = (int.from_bytes(removed) ^ 1 << generator.randrange(8 * length)).to_bytes(length)
        case _:
            value = generator.choice(BOUNDARY_INTEGERS) % 256**length
            replacement = value.to_bytes(length, generator.choice(["little", "little", "big"]))
    return contents[:start] + replacement + contents[start + length :]


def mutate_text(generator, contents):
    """Edit one number, word or line, or insert punctuation. A long repetition reveals a quadratic step."""
    pattern = generator.choice([rb"[-\d.]+", rb"[-\d.]+", rb"\w+", rb"[^\w.]", rb".*\n?"])
    matches = list(re.finditer(pattern, contents[:4000]))
    if not matches:
        return contents
    start, end = matches[draw_index(generator, len(matches))].span()
    token = contents[start:end]
    match generator.randrange(8):
        case 0:
            replacement = b""
        case 1:
            replacement = generator.choice(matches)[0]
        case 2 | 3:
            replacement = generator.choice([token, b""]) + generator.choice(_SYNTAX_TOKENS)
        case 4:
            unit = generator.choice([token, b""]) + generator.choice([b"", *_SYNTAX_TOKENS])
            byte_count = generator.choices([10, 100, 5000, 100_000, 600_000], [60, 30, 8, 1.5, 0.5])[0]
            replacement = token + unit * (1 + byte_count // max(len(unit), 1))
        case _:
            replacement = generator.choice(_NUMBER_TOKENS)
    return contents[:start] + replacement + contents[end:]


def write_archive(generator, members):
    """Return a zip archive of `members`, a dict of bytes by name. Its checksums are valid."""
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, contents in members.items():
            compression = generator.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
            archive.writestr(zipfile.ZipInfo(name), contents, compression)
    return buffer.getvalue()
