"""Privacy spending as text."""

from decimal import ROUND_CEILING, Decimal


def format_epsilon(epsilon: float, decimals: int = 3) -> str:
    """Round up to `decimals`, so that the text never understates `epsilon`. Floating-point error is ignored."""
    value = Decimal(f"{epsilon:.12f}")
    return str(value.quantize(Decimal(10) ** -decimals, ROUND_CEILING) if value.is_finite() else epsilon)
