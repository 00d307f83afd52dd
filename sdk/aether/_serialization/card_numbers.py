"""Recognizes payment card numbers by their grouping, issuer prefix, length and Luhn check digit."""

import re

from aether._serialization.secret_hints import CARD_DIGITS

# Digits that are part of a word or of a decimal fraction are not a card number.
CARD_CANDIDATE = re.compile(
    rf"(?=[2-6])(?:(?<![A-Za-z0-9])(?<!\d\.)|(?<=\\[nrt])){CARD_DIGITS}(?![A-Za-z0-9]|\.\d)", re.A
)
_ISSUED_NUMBER = re.compile(
    r"4\d{15}(?:\d{3})?"  # Visa
    r"|(?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720)\d{12}"  # Mastercard
    r"|3[47]\d{13}"  # American Express
    r"|3(?:0[0-5]|[689]\d)\d{11}(?:\d\d)?"  # Diners Club
    r"|(?:6011|64[4-9]\d|65\d\d|352[89]|35[3-8]\d|220[0-4])\d{12}"  # Discover, JCB, Mir
    r"|(?:50(?:18|20|38)|5893|6304|6759|676[1-3]|62\d\d)\d{12,15}"  # Maestro, UnionPay
)
_SHORT_VISA_NUMBER = re.compile(r"4\d{12}")
_DOUBLED_DIGIT_SUMS = str.maketrans("0123456789", "0246813579")


def is_card_number(text: str, label: str) -> bool:
    """13 digits can also be a barcode, so they count only if `label`, the adjacent text, mentions a card."""
    digits = re.sub("[ .-]", "", text)
    is_short_visa = "card" in label.lower() and _SHORT_VISA_NUMBER.fullmatch(digits)
    if not (is_short_visa or _ISSUED_NUMBER.fullmatch(digits)):
        return False
    return sum(map(int, digits[::-2] + digits[-2::-2].translate(_DOUBLED_DIGIT_SUMS))) % 10 == 0
