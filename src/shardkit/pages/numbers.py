"""Write measured quantities for people to read: about three digits, with a unit."""

from __future__ import annotations


def number(value: float) -> str:
    """Return 12,345 or 12.3 or 0.0123. From 100 up, every digit before the point stays."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def compact(value: float) -> str:
    """Return 1.2M or 35k, where space is short."""
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= scale * 0.9995:
            return number(value / scale) + suffix
    return number(value)


def percent(share: float) -> str:
    """Return a share of 1 as a percentage that never rounds to none or to all."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}".replace(".0%", "%")


def duration(seconds: float) -> str:
    for unit, scale, least in (
        ("h", 3600, 7200),
        ("min", 60, 120),
        ("s", 1, 1),
        ("ms", 1e-3, 1e-3),
    ):
        if seconds >= least:
            return f"{number(seconds / scale)} {unit}"
    return f"{number(seconds * 1e6)} µs"


def ratio(value: float) -> str:
    return (
        f"{value:,.0f}x" if value >= 20 else f"{value:.1f}x" if value >= 1.995 else f"{value:.2f}x"
    )


def dollars(value: float) -> str:
    return "<$0.01" if 0 < value < 0.005 else f"${value:,.2f}"
