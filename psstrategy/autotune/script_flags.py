"""Read and replace the value of a flag in a script's arguments."""

from collections.abc import Sequence


def get_flag_value(arguments: Sequence[str], flag: str) -> str | None:
    """Return the value of the last occurrence of `flag`, as argparse does."""
    value = None
    for argument, next_argument in zip(arguments, [*arguments[1:], None], strict=False):
        if argument == flag:
            value = next_argument
        elif argument.startswith(f"{flag}="):
            value = argument.removeprefix(f"{flag}=")
    return value


def replace_flag_value(arguments: Sequence[str], flag: str, value: object) -> list[str]:
    """Set every occurrence of `flag` to `value`, or append it. A list becomes several arguments."""
    values = list(map(str, value if isinstance(value, list) else [value]))
    options_end = arguments.index("--") if "--" in arguments else len(arguments)
    remaining, result, has_flag = list(arguments[:options_end]), [], False
    while remaining:
        argument = remaining.pop(0)
        if argument.partition("=")[0] != flag:
            result.append(argument)
            continue
        for _ in values if argument == flag else ():
            if remaining and not remaining[0].startswith("--"):
                del remaining[0]
        is_inline = "=" in argument and len(values) == 1
        result += [f"{flag}={values[0]}"] if is_inline else [flag, *values]
        has_flag = True
    return [*result, *([] if has_flag else [flag, *values]), *arguments[options_end:]]
