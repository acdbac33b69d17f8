"""Tells from its bytecode whether the code that formats a value only logs the text."""

import dis
from collections.abc import Iterator
from types import CodeType, FrameType

_LOGGERS = {"print", "write", "warn", "log", "debug", "info", "warning", "error", "critical"}
# These format a value to show it, whoever called them.
_LIBRARIES = ("logging", "warnings", "pprint", "torch", "offramp")
_ENDS = ("POP_TOP", "RAISE_VARARGS", "RETURN_", "STORE_", "POP_JUMP", "FOR_ITER")


def is_only_logged(frame: FrameType) -> bool:
    """Whether the text that `frame` is making goes only to a log, a list or an exception."""
    if _is_library(frame):
        return True
    statements = list(_statements(frame.f_code))
    pending = [next(each for each in statements if each[-1].offset >= frame.f_lasti)]
    for statement in pending:
        end = statement[-1]
        if end.opname in ("STORE_FAST", "STORE_ATTR"):
            pending += [s for s in statements if end.argval in _loaded(s) and s not in pending]
        elif end.opname == "RETURN_VALUE":
            caller, is_text = frame.f_back, frame.f_code.co_name.endswith(("repr__", "str__"))
            # What `forward` or a hook returns to PyTorch is a result.
            if not caller or not (is_text if _is_library(caller) else is_only_logged(caller)):
                return False
        elif end.opname != "RAISE_VARARGS" and not (end.opname == "POP_TOP" and _logs(statement)):
            return False
    return True


def _is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def _statements(code: CodeType) -> Iterator[list[dis.Instruction]]:
    statement = []
    for instruction in dis.get_instructions(code):
        statement.append(instruction)
        if instruction.opname.startswith(_ENDS):
            yield statement
            statement = []


def _loaded(statement: list[dis.Instruction]) -> set[object]:
    """The names of variables and attributes. One instruction can load two."""
    loads = (i.argval for i in statement if "LOAD_" in i.opname and i.opcode not in dis.hasconst)
    return {name for names in loads for name in (names if isinstance(names, tuple) else [names])}


def _logs(statement: list[dis.Instruction]) -> bool:
    names = _loaded(statement)
    calls = sum(i.opname == "CALL" for i in statement) - len(names & {"str", "repr", "format"})
    return not names.isdisjoint(_LOGGERS) or ("append" in names and calls == 1)
