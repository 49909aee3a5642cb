"""Measures how deeply decoded JSON is nested, without recursion."""


def is_deeper(value: object, depth: int) -> bool:
    """Whether it has more than `depth` levels of objects and arrays."""
    level = [value]
    for _ in range(depth + 1):
        if not (containers := [each for each in level if isinstance(each, dict | list)]):
            return False
        level = [child for each in containers for child in (each.values() if isinstance(each, dict) else each)]
    return True
