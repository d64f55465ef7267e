"""Files of numbers and names, as editors save them."""


def decode_text(raw: bytes) -> str:
    """UTF-16 by its byte-order mark, else UTF-8. A stray byte in a comment or a name is no reason to refuse a file."""
    return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
