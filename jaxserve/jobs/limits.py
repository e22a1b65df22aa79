"""How much one row may ask for."""

from dataclasses import dataclass

from jaxserve.errors import InvalidArgumentError


@dataclass(frozen=True, kw_only=True)
class RowLimits:
    """A row over a limit becomes an error row, before anything of it is tokenized."""

    line_bytes: int = 32 << 20
    text_chars: int = 4_000_000
    """Of all the prompts, messages or documents in a row."""
    n: int = 1024
    """Samples: `n` times the row's prompts."""
    inputs: int = 2048
    """Texts to embed, rerank or score."""
    stops: int = 64
    images: int = 32
    schema_bytes: int = 256 << 10
    """Of a JSON schema, a regex or a grammar."""

    def check(self, limit: str, amount: int, what: str) -> None:
        if amount > (most := getattr(self, limit)):
            raise InvalidArgumentError(f"The row has {amount:,} {what}, but the limit is {most:,}. Make it smaller.")
