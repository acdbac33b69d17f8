"""The chips that the plugin compiles for."""

from typing import NamedTuple


class Soc(NamedTuple):
    """QNN's number for a chip, its Hexagon version, and the NPU's on-chip memory (VTCM)."""

    number: int
    hexagon: int
    vtcm_mb: int
    has_fp16: bool = True


SOCS = {
    "QCM6490": Soc(93, 68, 2, has_fp16=False),
    "QCS6490": Soc(35, 68, 2, has_fp16=False),
    "QCS8300": Soc(82, 75, 8),
    "QCS8550": Soc(66, 73, 8),
    "QCS9100": Soc(77, 73, 8),
    "SA8255": Soc(52, 73, 8),
    "SA8295": Soc(39, 68, 8),
    "SA8797": Soc(72, 81, 16),
    "SC8380XP": Soc(60, 73, 8),
    "SC8480XP": Soc(88, 81, 8),
    "SM8450": Soc(36, 69, 8),
    "SM8475": Soc(42, 69, 8),
    "SM8550": Soc(43, 73, 8),
    "SM8635": Soc(68, 73, 4, has_fp16=False),
    "SM8650": Soc(57, 75, 8),
    "SM8735": Soc(85, 73, 8, has_fp16=False),
    "SM8750": Soc(69, 79, 8),
    "SM8845": Soc(97, 81, 8),
    "SM8850": Soc(87, 81, 8),
}


def soc_number(name: str) -> int:
    """A chip that the table lacks is named after QNN's number for it, as in "soc99"."""
    if name in SOCS:
        return SOCS[name].number
    digits = name.removeprefix("soc")
    if digits != name and digits.isascii() and digits.isdigit() and 0 < int(digits) < 2**31:
        return int(digits)
    raise ValueError(
        f"unknown soc {name!r}; the known ones are {', '.join(SOCS)}. For another chip, give "
        "QNN's number for it, as in 'soc99'"
    )


def soc_name(number: int) -> str:
    return next((name for name, soc in SOCS.items() if soc.number == number), f"soc{number}")
